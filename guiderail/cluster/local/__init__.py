"""The launcher of a cluster on this machine."""
