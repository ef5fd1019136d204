"""The built-in ops: a folder a family, with its reference, its C++ and its Triton."""
