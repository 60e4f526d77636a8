# Search the aggregator, CSC's size and the learning rate with Optuna and ASHA. Give --manifest.
job: tune-mil
search:
  algorithm: optuna
  trials: 40
  space:
    aggregator: [gated-abmil, dsmil, dtfd]
    csc: [false, true]
    atoms: [4, 8, 16, 32]
    layers: {low: 2, high: 8}
    learning_rate: {low: 1.0e-4, high: 3.0e-3, log: true}
