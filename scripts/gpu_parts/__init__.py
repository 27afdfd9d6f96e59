"""What `make gpu-check` measures, the weights that it uses, and its table."""
