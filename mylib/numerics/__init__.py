"""How results are compared, for the backend, the tools and the tests alike."""
