from featkit.cli.main import main

main()
