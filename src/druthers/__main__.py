from druthers.cli.commands import main

main()
