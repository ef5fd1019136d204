"""Cutting steps out of the terms around a product."""
