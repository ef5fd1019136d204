"""Errors that the command line reports in one line."""


class BadTarget(ValueError):
    """The name leads to no model."""


class Mismatch(RuntimeError):
    """mylib's outputs are not eager's, so its time would mean nothing."""
