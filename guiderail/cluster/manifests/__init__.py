"""A config as Ray Serve and KubeRay take it."""
