"""Turns a conversation into token ids and a constraint."""
