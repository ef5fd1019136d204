"""What runs a compiled graph with no Python between its kernels, and checks its guards quickly."""
