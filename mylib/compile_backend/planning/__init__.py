"""Replacing the Python between a graph's kernels with a plan."""
