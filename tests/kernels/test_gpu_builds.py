"""The Triton kernels compile for each GPU and fit its shared memory, at any length."""

import json
import os
import subprocess
import sys

import pytest

from mylib.registry.declare import catalog
from mylib.registry.schema.signature import invoke
from mylib.tools.check import gpu_builds
from tests.helpers import python

pytest.importorskip("triton")

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_120")
TILED = ("linear.steps", "gated_linear.steps", "qkv_linear.steps", "attention")


def test_the_largest_tiles_fit_99_kb():
    code = """
        import torch
        from mylib.kernels.matmul.triton_linear import gated_linear_steps
        from mylib.tools.check.gpu_builds import _compiling_for

        x, floats = torch.empty(16, 1024).bfloat16(), [torch.empty(64, 1024).bfloat16()]
        groups = [floats[0].char(), torch.empty(64, 32), torch.empty(64, 32).char()]
        with _compiling_for(86) as compiled:
            gated_linear_steps(x, floats, floats, "x * y", [], "float")
            gated_linear_steps(x, groups, groups, "x * y", [], "int8")
        print(*(binary.metadata.shared for binary, _ in compiled))
    """
    needs = list(map(int, python(code, TRITON_INTERPRET=0).stdout.split()))
    assert len(needs) == 2
    assert max(needs) <= 101_376


def test_each_kernel_compiles():
    """On its first example, for the two kinds of tensor cores in turn."""
    code = """
        import itertools
        from mylib.registry.declare import catalog
        from mylib.registry.schema.signature import invoke
        from mylib.tools.check.gpu_builds import _compiling_for, cases

        settings = itertools.cycle([(86, "float32"), (90, "bfloat16")])
        for op, (architecture, dtype) in zip(catalog.ops(), settings):
            for member in op.family():
                for kernel in (k for k in member.kernels if k.spec.device == "cuda"):
                    for _, arguments in itertools.islice(cases(op, member, kernel, [dtype]), 1):
                        with _compiling_for(architecture) as compiled:
                            invoke(kernel.body, member.spec, arguments)
                        print(*(binary.name for binary, _ in compiled))
    """
    assert len(set(python(code, TRITON_INTERPRET=0).stdout.split())) > 15


@pytest.mark.parametrize("architecture", [86, 90])
@pytest.mark.parametrize("name", TILED)
def test_the_examples_reach_the_tile_of_every_length(name, architecture, monkeypatch):
    def note(function, *args, **keywords):
        tiles.add(tuple(map(keywords.get, ("ROWS", "COLS", "KEYS", "STAGES", "num_stages"))))

    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", note)
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", note)
    monkeypatch.setattr("mylib.kernels.kit.triton_launch.architecture", lambda _: architecture)
    op, tiles = catalog.find(name), set()
    [kernel] = (kernel for kernel in op.kernels if kernel.spec.device == "cuda")
    others = []
    for _, arguments in gpu_builds.cases(op, op, kernel, ["bfloat16"]):
        invoke(kernel.body, op.spec, arguments)
        key, x = next(iter(arguments.items()))
        if x.shape[-2] == 1 and x.shape[-1] % 64 == 0:
            shapes = ((*x.shape[:-2], n, x.shape[-1]) for n in (9, 17, 300, 700, 5000))
            others += [arguments | {key: x.new_empty(shape)} for shape in shapes]
    built, tiles = tiles, set()
    for arguments in others:
        invoke(kernel.body, op.spec, arguments)
    assert len(tiles) > 2
    assert tiles <= built


@pytest.mark.gpu_builds
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_tile(architecture):
    words = ["check", "--arch", architecture, "--json"]
    command = [sys.executable, "-m", "mylib_entry", *words]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, stdout=subprocess.PIPE
    )
    builds = json.loads(result.stdout)["builds"]
    assert len(builds) > 1000
    assert [build for build in builds if build["problem"]] == []
