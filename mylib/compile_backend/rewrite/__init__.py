"""Putting a call in place of a site."""
