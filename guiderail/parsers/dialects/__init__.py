"""The HTTP APIs, each one decoder into a Generation and one encoder of its events.

Nothing here imports a web framework, so `guiderail replay` runs the same code as the server.
"""
