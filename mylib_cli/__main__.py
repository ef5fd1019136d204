from mylib_cli import main

main()
