"""What happens to a graph: normalize, match, select, rewrite, report."""

from mylib.compile_backend.entry import backend
from mylib.registry.declare import plugins

__all__ = ["backend"]

plugins.load()
