"""How Cosmos3 runs on the backends. `family.py` is the way in."""
