"""The three graphs as torch modules. Each takes a dict of tensors and returns one; `signatures` lists them."""
