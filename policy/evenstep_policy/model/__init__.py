"""The layers from which any family makes its graphs."""
