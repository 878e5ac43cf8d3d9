from dyn_cli.cli.main import main

main()
