"""Run the command-line interface as `python -m cnli_study`."""

from cnli_study.cli import main

main()
