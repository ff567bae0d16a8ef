from cairn_cli.main import main

main()
