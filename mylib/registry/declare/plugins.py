"""Ops of other packages, named in the entry-point group `mylib.ops`."""

import threading
from importlib import metadata

from mylib.registry.declare import catalog
from mylib.registry.errors import warn_once
from mylib.registry.text import printable

_lock = threading.RLock()
_states: dict[str, str] = {}


def load() -> dict[str, str]:
    """Imports each plugin once. Gives "loaded", or why not, for each."""
    with _lock:
        for entry in sorted(metadata.entry_points(group="mylib.ops"), key=lambda e: e.name):
            if (name := printable(f"{entry.name} ({entry.value})")) not in _states:
                _states[name] = "loaded"  # already now, since a plugin may import the backend
                if problem := _import(entry):
                    _states[name] = problem
                    warn_once(f"The mylib plugin {name} is left out: {problem}")
        return dict(_states)


def _import(entry: metadata.EntryPoint) -> str | None:
    before = catalog.ops()
    try:
        entry.load()
    except (Exception, SystemExit) as problem:
        for op in catalog.ops():
            # An op that is half declared may lack its fake, or its backward.
            if op not in before and op.spec.namespace != catalog.BUILT_IN:
                catalog.remove(op.name)
        return printable(f"{type(problem).__name__}: {problem}")
    return None
