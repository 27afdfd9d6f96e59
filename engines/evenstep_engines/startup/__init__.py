"""From a checkpoint to something warm that can serve."""
