"""The stage before autograd, and what a backward pass may read."""
