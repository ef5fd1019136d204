"""Holding a compiled function against eager: results, strides, gradients and writes."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mylib.compile_backend.recorder import Recorder
from tests.helpers import ALWAYS


def outcome(function, args, trains):
    """The results, the gradients and the arguments afterwards."""
    copies = {}

    def copied(x):
        memory = copies.setdefault(x.untyped_storage().data_ptr(), x.untyped_storage().clone())
        own = x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())
        vars(own).update(vars(x))
        return own.requires_grad_(x.requires_grad)

    args = tree_map_only(torch.Tensor, copied, args)
    with torch.set_grad_enabled(trains):
        results = function(*args)
    leaves = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.requires_grad and trains]
    total = sum(y.float().sin().sum() for y in tree_leaves(results))
    return results, torch.autograd.grad(total, leaves) if leaves else (), args


def assert_eagers(function, *calls, backend=None, trains=False, close=1e-4, **settings):
    recorder = Recorder()
    settings = {"options": ALWAYS, "fullgraph": True} | settings
    compiled = torch.compile(function, backend=backend or recorder, **settings)
    for args in calls:
        got, expected = (outcome(x, args, trains) for x in (compiled, function))
        torch.testing.assert_close(got, expected, atol=close, rtol=close)
        assert [y.stride() for y in tree_leaves(got[0])] == [
            y.stride() for y in tree_leaves(expected[0])
        ]
    return recorder


def dynamic(tensors, axis=0):
    for x in tensors:
        torch._dynamo.maybe_mark_dynamic(x, axis)
    return tensors
