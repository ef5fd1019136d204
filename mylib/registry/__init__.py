"""What an op is: its declaration, its specs, its place in `torch.library` and its C++ builds."""
