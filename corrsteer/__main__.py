from corrsteer.cli.app import main

main()
