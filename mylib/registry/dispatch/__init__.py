"""What a call of an op runs: a kernel, its reference, or its autograd rule."""
