"""The kernel tests again, on each narrower path that this processor can run."""

from pathlib import Path

import pytest

from mylib.registry import machine
from tests.helpers import python

NARROWER = {"AVX512": ["avx2", "default"], "AVX2": ["default"]}


@pytest.mark.parametrize("capability", NARROWER.get(machine.instruction_set(), []))
def test_kernels(capability):
    chosen = (
        "(by_size or test_sizes or finite or choice or blocks or range or groups or masks or chunks"
        " or broadcast or sees_no_key or extreme or every_8_bit or aten) and not triton"
    )
    code = f"""
        import pytest, torch
        assert torch.backends.cpu.get_cpu_capability() == {capability.upper()!r}
        files = ["test_matrix.py", "test_kernels.py", "test_attention_gradients.py",
                 "test_formats.py", "test_conv.py"]
        raise SystemExit(pytest.main(["-qx", *files, "-k", {chosen!r}]))
    """
    # Building is most of the time. With no fused multiply-add, optimising changes no rounding.
    flags = {"MYLIB_CXXFLAGS": "-Og"} if capability == "default" else {}
    result = python(code, cwd=Path(__file__).parent, ATEN_CPU_CAPABILITY=capability, **flags)
    assert " passed" in result.stdout
