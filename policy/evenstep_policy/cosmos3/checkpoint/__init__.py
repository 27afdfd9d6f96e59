"""Reads the folders that Cosmos3's trainers write."""
