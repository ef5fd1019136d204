"""Steps: the elementwise work that rides in a tile, as an expression that travels in the call."""
