"""Which arm and which replica serve a turn."""
