"""The Cosmos3 family: its checkpoints, its towers, its policy and its world model."""
