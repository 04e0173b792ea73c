from featkit._cli.main import main

main()
