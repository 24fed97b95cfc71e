from tokenpace.ui.cli.main import main

main()
