from raysod.cli.main import main

main()
