"""What the families share: C++ headers, Triton functions, and pieces of references and rules."""
