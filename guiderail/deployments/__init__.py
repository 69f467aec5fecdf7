"""The four Ray Serve deployments, and the messages between them."""
