"""Ops with their own backward, dropout, and what a backward pass may read."""
