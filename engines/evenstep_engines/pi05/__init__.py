"""π0.5 as the backends, the cache and the gate see it."""
