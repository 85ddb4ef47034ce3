"""Kubernetes manifests from a config. Nothing here contacts a cluster."""
