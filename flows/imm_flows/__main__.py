from imm_flows.cli import main

main()
