from devhook.main import main

main()
