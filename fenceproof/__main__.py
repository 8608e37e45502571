from fenceproof.cli import main

main(prog_name="fenceproof")
