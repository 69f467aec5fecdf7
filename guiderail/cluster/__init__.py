"""The config file, the Serve applications built from it, the launcher and the CLI."""
