"""explain, bench and the command line."""
