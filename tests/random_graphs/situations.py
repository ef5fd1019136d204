"""The circumstances in which a program is compiled.

Most programs have every kernel forced and no code generated, which is quick. The others run as a
user's do, through `backend="mylib"` with no options. Some of those meet a mishap, after which
the backend has to make a second attempt. All that is patched in the backend is patched here.
"""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch

from mylib.compile_backend import compilation
from mylib.compile_backend.entry import Backend
from mylib.compile_backend.select import load, timing, verdicts
from mylib.registry.definition.kernel import Kernel
from mylib.registry.errors import BuildError

FORCED, FORCED_WITH_CODE = "forced kernels", "forced kernels and code"


def _timings_are_won():
    """At these sizes most are lost. They still run."""
    race = timing.race
    return mock.patch.object(timing, "race", side_effect=lambda *args: race(*args) and [1e-3, 2e-3])


@contextlib.contextmanager
def _timings_are_disturbed():
    with (
        mock.patch.object(load, "calms_down", return_value=False),
        mock.patch.object(load, "watch", return_value=lambda: True) as watch,
    ):
        yield watch


def _builds_fail():
    return mock.patch.object(Kernel, "prepare", side_effect=BuildError("a planted failure"))


def _fails_at_its_end(owner, name):
    """So that it has changed all that it would."""

    def patch():
        function = getattr(owner, name)

        def fail(*args, **kwargs):
            function(*args, **kwargs)
            raise RuntimeError("a planted failure")

        return mock.patch.object(owner, name, autospec=True, side_effect=fail)

    return patch


MISHAPS = {
    "a disturbed timing": _timings_are_disturbed,
    "a failed build": _builds_fail,
    "a failed pass": _fails_at_its_end(compilation, "fuse"),
    "a failed backend": _fails_at_its_end(Backend, "compile"),
}
PATCHES = {"default options": contextlib.nullcontext, "timings won": _timings_are_won} | MISHAPS
# Generating code takes some twenty times as long as the rest.
SHARES = {FORCED: 92, "default options": 1, "timings won": 3} | dict.fromkeys(MISHAPS, 1)
SITUATIONS = (FORCED, FORCED_WITH_CODE, *PATCHES)


@contextlib.contextmanager
def first_compile():
    """No graph is cached and nothing has been timed, so that a seed does the same each time."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(verdicts, "_folder", lambda: Path(folder)),
        mock.patch.dict(os.environ, MYLIB_TRUST_TIMINGS="1"),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
