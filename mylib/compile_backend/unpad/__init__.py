"""Leaves out the tokens that no result depends on: padding, and most of the last layer."""
