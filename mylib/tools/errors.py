"""Errors that the command line reports in one line."""


class BadInput(ValueError):
    """A name, a file or an option that the user gave cannot be used."""


class Mismatch(RuntimeError):
    """mylib's outputs are not eager's, so its time would mean nothing."""
