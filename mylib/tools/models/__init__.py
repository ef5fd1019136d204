"""A user's model as the tools load, search and call it."""
