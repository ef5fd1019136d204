"""A plan: Inductor's Python wrapper as a list of instructions, which C++ runs."""
