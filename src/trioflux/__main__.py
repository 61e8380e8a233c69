from trioflux.cli import main

main(prog_name="trioflux")
