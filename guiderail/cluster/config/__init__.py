"""The config file: its text, its keys and their rules."""
