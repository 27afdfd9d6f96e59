"""Each mode is a layout and its defaults. `selection` picks one for a task."""
