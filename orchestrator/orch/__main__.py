from orch.cli.main import main

main()
