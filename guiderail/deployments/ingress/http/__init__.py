"""The FastAPI app: routes, keys, and the HTTP frame round a run."""
