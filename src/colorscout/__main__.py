from colorscout.cli import main

main(prog_name="colorscout")
