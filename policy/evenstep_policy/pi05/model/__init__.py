"""The three graphs as plain torch modules."""
