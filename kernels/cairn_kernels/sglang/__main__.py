from cairn_kernels.sglang.command import main

main()
