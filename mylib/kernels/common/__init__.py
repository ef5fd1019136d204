"""What the families share: C++ headers, the activations, and rules for `supports`."""
