from fedstudy.cli.main import main

main()
