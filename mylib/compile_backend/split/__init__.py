"""Compiling each distinct layer of a graph once."""
