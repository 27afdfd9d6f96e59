"""Trains the demo policy from a scripted expert: `python -m evenstep_sim.training FOLDER`."""
