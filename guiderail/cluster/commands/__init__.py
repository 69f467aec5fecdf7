"""The `guiderail` command and its subcommands."""
