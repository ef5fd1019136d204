"""PyTorch's own samples of ops and modules, run through the backend."""
