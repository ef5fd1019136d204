"""The oracle, and ways to see which kernels ran."""

import contextlib
import os
import subprocess
import sys
import textwrap

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mylib.compile_backend.recorder import Recorder
from mylib.numerics.accuracy import Rule
from mylib.numerics.float64 import widened
from mylib.numerics.gradients import gradients, upstream_like

ALWAYS = {"mylib.select": "always", "mylib.strict": True}

launches = None  # under the fixture `triton_target`, each Triton function that was launched


def assert_accurate(got, eager, exact):
    """At most twice eager's own error against float64, plus 2 ulp of the largest value."""
    for ours, theirs, truth in zip(*map(tree_leaves, (got, eager, exact)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.shape == truth.shape
        if ours.is_floating_point():
            difference = Rule([theirs], [truth.double()]).difference([ours])
            assert difference is None, difference.describe(f"a {ours.dtype} result")
        else:
            assert torch.equal(ours, theirs)


@contextlib.contextmanager
def kernels_that_run(empty=False):
    """Yields a list that afterwards holds the name of each op whose kernel was called."""
    ran, before = [], len(launches or ())
    with torch.autograd.profiler.profile() as profile:
        yield ran
    ends = {}
    for event in profile.kineto_results.events():
        # A kernel's first call loads it, and then enters it again.
        if event.start_ns() < ends.get(call := (event.name(), event.start_thread_id()), 0):
            continue
        ends[call] = event.end_ns()
        op, _, kernel = event.name().replace("__saving", "").partition("__")
        # A kernel whose build failed is entered too, but that warns, which fails any test.
        if kernel and op.startswith(("mylib::", "demo::")):
            assert op.startswith("demo::") or kernel == ("cpp" if launches is None else "triton")
            ran.append(op)
    if launches is not None and ran and not empty:
        assert len(launches) > before


def with_gradients(function, args, frozen=()):
    """The outputs, and the gradients of the float arguments under random upstream gradients."""
    args = [x.detach() if torch.is_tensor(x) else x for x in args]
    leaves = [
        x.requires_grad_()
        for index, x in enumerate(args)
        if torch.is_tensor(x) and x.is_floating_point() and index not in frozen
    ]
    outputs = tree_leaves(function(*args))
    assert any(y.requires_grad for y in outputs)
    return outputs, gradients(outputs, leaves, noise_like(outputs))


def noise_like(outputs):
    """Upstream gradients that are transposed in memory."""

    def transposed(tensors):
        return [x.permute(*range(x.ndim)[::-1] or [()]) for x in tensors]

    return transposed(upstream_like(transposed([y.detach() for y in outputs])))


def trained(function, *args, options=ALWAYS, dynamic=False, frozen=()):
    """As `fused`, with a backward pass."""
    recorder = Recorder()
    compiled = torch.compile(function, backend=recorder, options=options, dynamic=dynamic)
    with_gradients(compiled, args, frozen)
    with kernels_that_run() as ran:
        got = with_gradients(compiled, args, frozen)
    exact = widened(with_gradients(function, widened(args), frozen))
    assert_accurate(got, with_gradients(function, args, frozen), exact)
    report = recorder.report()
    assert set(ran) == set(report.counts())
    torch.compiler.reset()
    return report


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
