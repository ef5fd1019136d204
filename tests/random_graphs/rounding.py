"""Eager with random rounding errors, which shows how far a right result may move.

This is Monte Carlo arithmetic. A last bit after a sum can tip a cast or a relu, so no fixed
tolerance tells chance from a fault. Whatever chance can tip, these errors tip too. They are
relative, so a product with zero stays zero and a sum of one sign keeps it. Exact work gets none, so
a tie stays on eager's side.
"""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# ATen ops, with their in-place forms and gradients. Any other is taken to round nothing.
ARITHMETIC = re.compile(r"(add|r?sub|mul|div|sqrt|reciprocal|pow|leaky_relu)(_|_backward)?$")
SUMS = re.compile(r"((add|b|badd|addb)?mm|(add)?mv|dot|convolution|sum|cumsum)(_|_backward)?$")
REDUCTIONS = re.compile(r".*(mean|var|norm|softmax|attention|loss|pool|grouped_mm|index_(put|add))")
FUNCTIONS = re.compile(
    r"(exp|log|sin|cos|atan|tanh|erf|rsqrt|sigmoid|g?elu|silu|softplus|hardswish)(_|_backward)?$"
)
RANDOM = re.compile(r"randn?$")

FLOAT32_ULP = torch.finfo(torch.float32).eps
FLOAT32_ULPS = 4  # of error at most. Narrower types are computed in float32, and so get one


class RandomRounding(TorchDispatchMode):
    """An odd seed has the opposite errors of the one before, so that a value moves both ways.

    Every third pair of seeds leaves the arithmetic after a sum exact. Errors of its own would all
    but rule out an equality such as `h * 0.1 * 10 == h`, which holds for most values of `h`.
    """

    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed // 2)
        self._sign = (-1) ** seed
        self._moves_arithmetic = seed // 2 % 3 != 2
        self._inexact = set()
        """The storages of random floats, of rounded sums, and of all that follows from them."""
        self._has_begun = False

    def from_the_call_of(self, forward):
        """The inputs that are made before it must be everybody's."""

        def begin(*args):
            self._has_begun = True
            return forward(*args)

        return begin

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        follows = any(x.untyped_storage() in self._inexact for x in tensors)
        is_function = bool(FUNCTIONS.match(name))
        if SUMS.match(name):
            errs = follows or not all(map(_is_whole, tensors))
        else:
            is_moved = follows and self._moves_arithmetic and ARITHMETIC.match(name)
            errs = is_function or REDUCTIONS.match(name) or is_moved
        if errs and self._has_begun:
            # An error in each term is what another order of summing amounts to.
            moved = op(*tree_map_only(torch.Tensor, self._moved, args), **kwargs)
            result = op(*args, **kwargs)
            for y, other in zip(tree_leaves(result), tree_leaves(moved), strict=True):
                if torch.is_tensor(y) and y.is_floating_point():
                    y.copy_(self._moved(other) + self._noise(y) * _absolute_error(name, args))
        else:
            result = op(*args, **kwargs)
        if errs or follows or RANDOM.match(name):
            made = [y for y in tree_leaves(result) if torch.is_tensor(y) and y.is_floating_point()]
            self._inexact.update(y.untyped_storage() for y in made)
        return result

    def _moved(self, x):
        if not x.is_floating_point():
            return x.clone()
        error = max(torch.finfo(x.dtype).eps, FLOAT32_ULPS * FLOAT32_ULP)
        return (x.double() * (1 + error * self._noise(x))).to(x.dtype)

    def _noise(self, x):
        uniform = torch.rand(x.shape, generator=self._generator, dtype=torch.float64)
        return self._sign * (2 * uniform - 1)


def _absolute_error(name, args):
    """What does not shrink with the result."""
    if name == "_log_softmax_backward_data":  # a probability near 1 cancels against its label
        return FLOAT32_ULPS * FLOAT32_ULP * args[0].abs().nan_to_num(0, 0)
    return FLOAT32_ULP if FUNCTIONS.match(name) else 0  # an approximation errs in its tails too


def _is_whole(x):
    """And so small that sums of products are exact in any order."""
    return bool(((x == x.round()) & (x.abs() <= 256)).all()) if x.is_floating_point() else True
