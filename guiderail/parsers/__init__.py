"""The wire formats of model families: prompts in, grammars, and events out."""
