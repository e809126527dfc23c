from bbt.cli.app import main

main()
