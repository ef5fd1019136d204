import contextlib

import pytest
import torch
from torch import nn

import mylib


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
