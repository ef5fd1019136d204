"""The oracle, and ways to see which kernels ran."""

import contextlib
import os
import subprocess
import sys
import textwrap

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mylib.compile_backend.recorder import Recorder

ALWAYS = {"mylib.select": "always", "mylib.strict": True}


def widened(tree):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, tree)


def assert_accurate(got, eager, exact):
    """At most twice eager's own error against float64, plus 2 ulp of the largest value."""
    for ours, theirs, truth in zip(*map(tree_leaves, (got, eager, exact)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs)
            continue
        finite = truth.isfinite()
        torch.testing.assert_close(ours[~finite].double(), truth[~finite], equal_nan=True)
        if finite.any():
            error, own = ((y.double() - truth)[finite].abs().max().item() for y in (ours, theirs))
            ulp = torch.finfo(ours.dtype).eps * truth[finite].abs().max().item()
            assert error <= 2 * own + 2 * ulp, (
                f"error {error:.3g}, eager's {own:.3g}, ulp {ulp:.3g}"
            )


@contextlib.contextmanager
def kernels_that_run():
    """Yields a list that afterwards holds the name of each op whose kernel was called."""
    ran = []
    with torch.autograd.profiler.profile() as profile:
        yield ran
    for event in profile.function_events:
        op, _, kernel = event.name.partition("__")
        # A kernel whose build failed is entered too, but that warns, which fails any test.
        if kernel and op.startswith(("mylib::", "demo::")):
            ran.append(op)


def fused(function, *args, options=ALWAYS, dynamic=False):
    """Runs the rewritten graph without generating code, checks its values, and gives the report."""
    recorder = Recorder()
    compiled = torch.compile(function, backend=recorder, options=options, dynamic=dynamic)

    def copies():
        return tree_map_only(torch.Tensor, torch.clone, args)

    with torch.no_grad():
        compiled(*copies())
        with kernels_that_run() as ran:
            got = compiled(*copies())
        eager = function(*copies())
        assert_accurate(got, eager, widened(function(*widened(copies()))))
    for ours, theirs in zip(tree_leaves(got), tree_leaves(eager), strict=True):
        assert ours.is_contiguous() == theirs.is_contiguous()
    report = recorder.report()
    assert set(ran) == set(report.counts())
    torch.compiler.reset()
    return report


def python(code, cwd=None, check=True, **environment):
    """Runs code in a new process."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {key: str(value) for key, value in environment.items()},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0 or not check, result.stdout[-3000:] + result.stderr[-3000:]
    return result
