"""What a call of a built-in kernel must satisfy."""

import functools

import torch
from torch.utils._pytree import tree_leaves

from mylib.registry.schema.signature import map_tensors
from mylib.tools.check.oracle import Oracle
from tests.helpers import assert_accurate, kernels_that_run, noise_like, widened
from tests.kernels.matrix import Spread, trainable_in


def is_empty(arguments):
    return next(iter(arguments.values())).numel() == 0


def check(name, arguments):
    """The kernel runs, is accurate, leaves its inputs alone, and has the fake kernel's layout."""
    op = Spread(name)
    before = map_tensors(torch.clone, arguments)
    with kernels_that_run(is_empty(arguments)) as ran:
        got = op(**arguments)
    assert op.spec.public_name in ran
    assert_accurate(got, op.reference(**arguments), op.reference(**widened(arguments)))
    torch.testing.assert_close(
        [x for x in arguments.values() if torch.is_tensor(x)],
        [x for x in before.values() if torch.is_tensor(x)],
        rtol=0,
        atol=0,
        equal_nan=True,
    )
    meta = map_tensors(
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), arguments
    )
    for real, fake in zip(tree_leaves(got), tree_leaves(op(**meta)), strict=True):
        assert real.shape == fake.shape
        assert real.numel() == 0 or real.squeeze().stride() == fake.squeeze().stride()
    return got


def gradients(function, arguments, trainable, used, twice):
    """Backward runs twice, gives the same bits, and leaves the upstream gradients alone."""
    leaves = {key: arguments[key].detach().requires_grad_() for key in trainable}
    given = arguments | leaves | {key: leaves[same] for key, same in twice.items()}
    outputs = [y for y in tree_leaves(function(**given))[used] if y.requires_grad]
    if not outputs:
        return []
    upstream = noise_like(outputs)
    first, second = (
        torch.autograd.grad(
            outputs, list(leaves.values()), upstream, retain_graph=True, materialize_grads=True
        )
        for _ in range(2)
    )
    same = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    same(first, second)
    same(upstream, noise_like(outputs))
    return outputs, first


def load(op):
    """A first call that loads the library would be recorded twice."""
    for kernel in op.implementation.kernels:
        if kernel.serves(torch.get_default_device()):
            kernel.prepare()


def check_gradients(name, arguments, trainable=None, used=slice(None), twice=None, nearby=0):
    """Eager's error may be taken from `nearby` calls too, as the documented bound has it."""
    op = Spread(name)
    load(op)
    how = trainable or trainable_in(arguments), used, twice or {}
    before = map_tensors(torch.clone, arguments)
    with kernels_that_run(is_empty(arguments)) as ran:
        got = gradients(op, arguments, *how)
    assert op.spec.public_name in ran
    if backward := op.gradient or op.implementation.gradient:
        # The discounted scan's backward calls the op itself.
        name = backward.spec.public_name
        assert name in ran if backward.kernels else ran.count(op.name) == 3
    if nearby:
        oracle = Oracle(lambda x: tree_leaves(gradients(op.reference, x, *how)), before, nearby)
        assert [y.dtype for y in tree_leaves(got)] == [y.dtype for y in oracle.eager]
        assert oracle.difference(tree_leaves(got)) is None
    else:
        exact = gradients(op.reference, widened(before), *how)
        assert_accurate(got, gradients(op.reference, arguments, *how), exact)
