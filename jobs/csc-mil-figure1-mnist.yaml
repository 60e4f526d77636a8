# CSC-MIL, Figure 1: attention on the nines of MNIST-bags. The run draws attention.png.
# Add --set mil.shift=0 --set mil.dropout=0 to train with no more than the paper states.
job: train-mil
name: csc-mil-figure1
benchmark: mnist-bags
mnist: {train: 200, test: 50}
mil: {aggregator: abmil, epochs: 40, learning_rate: 5.0e-4, weight_decay: 1.0e-4}
variants: [{csc: false}, {csc: true}]
