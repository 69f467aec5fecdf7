"""A config as Kubernetes objects. They refer to those in k8s/base by name."""
