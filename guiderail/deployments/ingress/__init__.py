"""The HTTP front: dialects, routing, and streams that outlive an engine."""
