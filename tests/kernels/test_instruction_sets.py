"""The kernel tests again, on each narrower path that this processor can run."""

from pathlib import Path

import pytest

from mylib.registry.host import machine
from tests.helpers import python

NARROWER = {"AVX512": ["avx2", "default"], "AVX2": ["default"]}.get(machine.instruction_set(), [])
FILES = [
    *("test_matrix.py", "test_kernels.py", "attention/test_attention_gradients.py"),
    *("matmul/test_formats.py", "matmul/test_gguf.py", "conv/test_conv.py", "ssm/test_state.py"),
]


def run(capability, chosen, **environment):
    code = f"""
        import pytest, torch
        assert torch.backends.cpu.get_cpu_capability() == {capability.upper()!r}
        raise SystemExit(pytest.main(["-qx", *{FILES}, "-k", "({chosen}) and not triton"]))
    """
    result = python(code, cwd=Path(__file__).parent, ATEN_CPU_CAPABILITY=capability, **environment)
    assert " passed" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_kernels(capability):
    if capability not in NARROWER:
        pytest.skip("it is not narrower than this processor's own path")
    run(
        capability,
        "by_size or test_sizes or finite or choice or blocks or range or groups or masks or chunks"
        " or broadcast or sees_no_key or extreme or every_8_bit or aten or around_a_chunk"
        " or test_gguf or each_path",
    )


@pytest.mark.slow
@pytest.mark.skipif(not NARROWER, reason="the other tests run the portable path")
def test_every_portable_kernel_once():
    """Building is most of the time. With no fused multiply-add, optimising changes no rounding."""
    run("default", "choice or extreme or every_8_bit or aten or at_once", MYLIB_CXXFLAGS="-Og")
