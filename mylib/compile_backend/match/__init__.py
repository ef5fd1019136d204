"""Finding each op among the terms, and the FX nodes that it would replace."""
