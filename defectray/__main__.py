from defectray.cli import main

main()
