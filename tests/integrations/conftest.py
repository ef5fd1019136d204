import contextlib

import pytest
import torch
from torch import nn

import mylib
from mylib.compile_backend import torch_private
from mylib.compile_backend.entry import Backend
from mylib.compile_backend.select import timing


@pytest.fixture
def no_codegen(monkeypatch, verdict_folder):
    """The backend generates no code, and our kernels win every race."""
    compile = Backend.compile

    def quickly(self, compilation, module, inputs, config, *_):
        with torch_private.uncached(), torch_private.eager_backward():
            return compile(self, compilation, module, inputs, config, torch_private.lower_to_python)

    monkeypatch.setattr(Backend, "compile", quickly)
    monkeypatch.setattr(timing, "race", lambda *_: [1, 2])


@pytest.fixture
def all_compiled(monkeypatch):
    """A context in which no layer may run in eager, and the ops must be fused."""
    eager = []

    def watch(kind):
        plain = kind.forward

        def forward(self, x):
            if not torch.compiler.is_dynamo_compiling():
                eager.append(self)
            return plain(self, x)

        monkeypatch.setattr(kind, "forward", forward)

    for kind in (nn.Linear, nn.Conv1d, nn.Conv2d):
        watch(kind)

    @contextlib.contextmanager
    def check(model, most_graphs, ops=("attention",)):
        eager.clear()
        yield
        status = mylib.status(model)
        assert not eager and not status.eager, status
        assert 0 < len(status.graphs) <= most_graphs, status
        assert {f"mylib::{op}" for op in ops} <= set(status.counts()), str(status.graphs[0].report)

    return check
