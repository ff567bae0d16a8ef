from cairn_kernels.cli import main

main()
