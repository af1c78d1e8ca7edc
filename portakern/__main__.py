from portakern.tools.cli import main

main()
