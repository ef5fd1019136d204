"""What happens to a graph: normalize, match, select, rewrite, report."""

from mylib.compile_backend.entry import backend

__all__ = ["backend"]
