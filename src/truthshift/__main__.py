from truthshift.cli import main

main()
