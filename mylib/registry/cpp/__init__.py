"""C++ kernels: checked at declaration, built on first use, and handed to the dispatcher."""
