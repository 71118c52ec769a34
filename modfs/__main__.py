from modfs.cli import main

main()
