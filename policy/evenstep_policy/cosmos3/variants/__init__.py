"""Requests whose denoise passes do not all run on the same engine."""
