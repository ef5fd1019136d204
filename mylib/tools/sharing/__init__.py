"""The catalogue and the verdicts, in files and over HTTP."""
