"""Cosmos3 as a world model: video, sound and dynamics, from the towers and the sampler that the policy uses."""
