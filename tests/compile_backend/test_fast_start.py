"""Building side by side, and carrying compiled graphs to another machine."""

import threading

import pytest
import torch.nn.functional as F
from torch import randn

from mylib import BuildError
from mylib.compile_backend.select import builds
from mylib.registry.cpp.attempts import Attempts
from mylib.registry.cpp.library import CppFunction
from mylib.registry.cpp.parts import Part
from mylib.registry.declare import catalog
from mylib.registry.host import machine
from mylib.registry.steps import native
from tests.helpers import fused, python
from tests.test_recipes import blocks


def test_a_graphs_kernels_build_at_once(monkeypatch, capsys):
    with_primitives, with_inductor = (
        threading.Barrier(2 + others, timeout=60) for others in (len(native.parts()), 1)
    )
    files = []

    def build(body):
        files.append(body.path.name)
        with_primitives.wait()
        if isinstance(body, CppFunction):
            with_inductor.wait()
        return True

    def model(x, w):
        h = F.linear(x, w)
        return F.scaled_dot_product_attention(h, h, h)

    monkeypatch.setattr(CppFunction, "try_to_build", build)
    monkeypatch.setattr(Part, "try_to_build", build)
    monkeypatch.setattr(builds, "_LOOKUP_SECONDS", 0)
    monkeypatch.setattr(builds, "_prepare_inductor", with_inductor.wait)
    fused(model, randn(1, 2, 9, 16), randn(16, 16))
    assert set(files) == {"attention.cpp", "linear.cpp", "primitive.h"}
    assert "linear.cpp is built (" in capsys.readouterr().err


@pytest.mark.skipif(machine.instruction_set() != "AVX512", reason="it is about AVX-512")
def test_inductors_probes_are_spared_only_after_a_build_of_ours():
    native.parts()[0].build()
    code = """
        from unittest import mock
        import torch
        from torch._inductor import cpu_vec_isa as isa
        from mylib.compile_backend.select import builds
        from mylib.registry.cpp.parts import Part

        with mock.patch.object(isa.VecISA, "check_build", return_value=True) as probe:
            with mock.patch.object(Part, "is_built", return_value=False):
                builds.spare_inductors_probes()
            with torch._inductor.config.patch({"cpp.cxx": (None, "gcc")}):
                builds.spare_inductors_probes()
            assert isa.valid_vec_isa_list.cache_info().currsize == 0
            builds.spare_inductors_probes()
            assert isa.pick_vec_isa().bit_width() == 512
        assert mock.call(isa.VecISA._avx_code) not in probe.call_args_list
        assert torch._inductor.config.cpp.vec_isa_ok is None
    """
    python(code, TORCHINDUCTOR_VEC_ISA_OK="")


def test_a_failed_build_is_not_repeated(monkeypatch):
    def fail():
        raise BuildError("planted")

    body = catalog.find("rope").kernels[0].body
    for name, value in {"_loaded": None, "_attempts": Attempts(), "build": fail}.items():
        monkeypatch.setattr(body, name, value)
    assert not body.try_to_build()
    monkeypatch.setattr(body, "build", pytest.fail)
    with pytest.raises(BuildError, match="planted"):
        body.register("unused")


SETUP = """
import pathlib, torch
from mylib.compile_backend.select import timing, verdicts
from tests.helpers import kernels_that_run

verdicts._folder = lambda: pathlib.Path({machine!r}, "verdicts")
torch.manual_seed(0)
model, example = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(8, 64)
"""
FIRST = """
timing.race = lambda *_: [1, 2]
with torch.no_grad():
    torch.compile(model, backend="mylib")(example)
pathlib.Path("artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
"""
SECOND = """
counters = torch._dynamo.utils.counters
assert not counters["frames"]
torch.compiler.load_cache_artifacts(pathlib.Path("artifacts").read_bytes())
for _ in range(2):
    with torch.no_grad(), kernels_that_run() as ran:
        both = run(model, example), torch.compile(model, backend="mylib")(example)
torch.testing.assert_close([output, *both], [model(example)] * 3)
assert ran == ["mylib::linear"] * 2, ran
assert not verdicts.stored() and not counters["inductor"]["fxgraph_cache_miss"]
"""


def test_an_equal_machine_starts_without_compiling(tmp_path, pytestconfig):
    saving, loading = blocks("A server")
    for host, code in (("first", FIRST + saving), ("second", loading + SECOND)):
        own = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / host, "PYTHONPATH": pytestconfig.rootpath}
        python(SETUP.format(machine=host) + code, cwd=tmp_path, **own)
