import os

import pytest
import torch

from mylib.registry import catalog, errors

os.environ["TRITON_INTERPRET"] = "1"  # read when a Triton kernel is defined


@pytest.fixture(autouse=True)
def isolated():
    """Each test starts with the built-in ops, a fresh Dynamo, and no warning given yet."""
    before = {op.name for op in catalog.ops()}
    torch.manual_seed(0)
    errors._warned.clear()
    yield
    for op in catalog.ops():
        if op.name not in before:
            catalog.remove(op.name)
    torch.compiler.reset()


@pytest.fixture
def verdict_folder(tmp_path, monkeypatch):
    """Empty verdicts, beside the usual builds."""
    from mylib.compile_backend import verdicts

    monkeypatch.setattr(verdicts, "_folder", lambda: tmp_path / "verdicts")
    return tmp_path / "verdicts"
