from rayloom.cli.main import main

main()
