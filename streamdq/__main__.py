from streamdq.cli import main

main()
