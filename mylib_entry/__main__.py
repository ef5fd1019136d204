from mylib_entry.cli import main

main()
