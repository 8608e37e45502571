"""One file for each subcommand; `cli.py` loads its `command` by name."""
