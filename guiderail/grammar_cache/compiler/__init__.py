"""Compiles grammars in child processes, which can be limited, set aside and killed."""
