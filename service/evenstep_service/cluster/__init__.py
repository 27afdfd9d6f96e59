"""Replicas on Ray Serve. Only this package imports Ray, and importing `options` or `launch` does not."""
