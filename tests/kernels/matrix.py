"""Arguments for each built-in op, in each size, dtype and layout."""

import functools
import math

import pytest
import torch
from torch import randn

from mylib.registry.declare import catalog
from mylib.registry.definition import examples
from mylib.registry.lists import gathered
from mylib.tools.check import layouts
from tests import helpers

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def weight(rows, width):
    return randn(rows, width) / math.sqrt(width)


def int8_weight(name, rows, width):
    values = torch.randint(-128, 128, (rows, width), dtype=torch.int8)
    return {f"{name}[0]": values, f"{name}[1]": randn(rows) / 64 / math.sqrt(width)}


def labels(shape, classes):
    """Every fourth is ignored."""
    found = torch.randint(classes, shape)
    found.view(-1)[3::4] = -100
    return found


def images(rows, channels, shift=0):
    """A batch whose pixels are `rows`, cut into lines where they allow that."""
    batch, length = math.prod(rows[:-1]) * (0 not in rows), max([1, *rows[-1:]])
    height = next(n for n in (5, 3, 2, 1) if length % n == 0)
    return randn(batch, channels, height + shift, length // height + shift)


def convolution(x, filters, channels, *window, padding):
    """With a norm and a residual. The padding keeps the image's size."""
    size = math.prod(window)
    return {
        "x": x,
        "weight": weight(filters, channels * size).view(filters, channels, *window),
        "bias": randn(filters),
        "stride": (1,),
        "padding": padding,
        "dilation": (1,),
        "groups": x.shape[1] // channels,
        **{f"norm[{i}]": torch.rand(filters) + 0.5 for i in range(4)},
        "eps": 1e-3,
        "steps": "silu(x) + a0",
        "operands[0]": randn(len(x), filters, *x.shape[2:]),
    }


def pointwise(rows, width, mean):
    x = images(rows, min(width, 2100))
    given = convolution(x, 37, x.shape[1], 1, 1, padding=())
    for key in ("stride", "padding", "dilation", "groups"):
        del given[key]
    gate = None if mean else randn(*x.shape[:2], 1, 1)
    return given | {"gate": gate, "mean": mean, "operands[0]": randn(len(x), 37, 1, 1)}


def pooled_convolution(rows, width):
    x = images(rows, min(width, 300), 2)
    given = convolution(x, 37, x.shape[1], 2, 2, padding=(1, 1))
    del given["operands[0]"]
    pooling = {"pool": "max", "pool_window": (3, 2), "pool_stride": (2,), "pool_padding": (1, 0)}
    return given | pooling | {"steps": "silu(x)", "operands": ()}


def transposed_convolution(rows, width):
    x = images(rows, min(width, 300))
    window = {"stride": (2, 1), "padding": (1, 0), "output_padding": (1, 0), "dilation": (1, 1)}
    filters = randn(x.shape[1], 37, 3, 2) / math.sqrt(3 * x.shape[1])
    residual = randn(len(x), 37, 2 * x.shape[2], x.shape[3] + 1)
    steps = {"norm": (), "eps": 1e-3, "steps": "silu(x) + a0", "operands[0]": residual}
    return {"x": x, "weight": filters, "bias": randn(37), **window, **steps}


def conv_gradient(rows, width, of_input):
    x = images(rows, min(width, 300), 2)
    window = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 1)}
    grad = randn(len(x), 37, (x.shape[2] + 1) // 2, x.shape[3] - 1)
    own = {"weight": randn(37, x.shape[1], 3, 2) / 9} if of_input else {"taps": (3, 2)}
    return {"grad": grad, "x": x, **own, **window}


def experts(rows, width, inner=21, count=5, per_token=2):
    """The last expert has no token."""
    return {
        "x": randn(*rows, width),
        "chosen": torch.randint(count - 1, (*rows, per_token)),
        "shares": torch.rand(*rows, per_token),
        "up[0]": weight(count * 2 * inner, width).view(count, 2 * inner, width),
        "down[0]": weight(count * width, inner).view(count, width, inner),
        "gate": (),
        "up_bias": randn(count, 2 * inner),
        "down_bias": randn(count, width),
    }


def on_logits(arguments):
    """The schema has no defaults before a list."""
    usual = {
        "class_weight": None,
        "ignore_index": -100,
        "reduction": "mean",
        "label_smoothing": 0.0,
    }
    steps = {"steps": "6 * sigmoid(x * a0) - x / 8", "operands[0]": torch.rand(()) + 0.5}
    given = {key: x for key, x in arguments.items() if key != "softcap"}
    return given | {key: x for key, x in usual.items() if key not in given} | steps


def batch_and_length(rows, step):
    """A single step has no length. Each of its rows has a whole state, so there are few."""
    return (min(math.prod(rows), 5),) if step else (math.prod(rows[:-1]), *(rows[-1:] or [1]))


def state_space(rows, width, size=20, step=False):
    steps, width = batch_and_length(rows, step), min(width, 1100)
    return {
        "x": randn(*steps, 4, width),
        "dt": torch.rand(*steps, 4, *[width] * step) / 4,
        "A": -2 * torch.rand(4),
        "B": randn(*steps, 2, size),
        "C": randn(*steps, 2, size),
        "state" if step else "initial": randn(steps[0], 4, width, size),
        "D": randn(4),
    } | ({} if step else {"chunk": 16})


def gated_delta(rows, width, size=20, step=False):
    (batch, *length), width = batch_and_length(rows, step), min(width, 1100)
    steps = batch, 2, *length
    return {
        "query": randn(*steps, size) / math.sqrt(size),
        "key": torch.nn.functional.normalize(randn(*steps, size), dim=-1),
        "value": randn(*steps, width),
        "log_decay": -torch.rand(steps) / 4,
        "beta": torch.rand(steps),
        "state" if step else "initial": randn(*steps[:2], size, width),
    } | ({} if step else {"chunk": 16})


# Each op's arguments for leading axes `rows` and a last axis of `width`. Lists are spread out.
# After a slash, a name tells apart arguments that take different paths through one op.
MAKERS = {
    "linear": lambda rows, width: {
        "x": randn(*rows, width),
        "weight": weight(53, width),
        "bias": randn(53),
        "activation": "gelu",
        "residual": randn(*rows, 53),
    },
    "gated_linear": lambda rows, width: {
        "x": randn(*rows, width),
        "gate_weight": weight(53, width),
        "up_weight": weight(53, width),
        "gate_bias": randn(53),
        "up_bias": randn(53),
    },
    "qkv_linear": lambda rows, width: {
        "x": randn(*rows, width),
        "q_weight": weight(53, width),
        "k_weight": weight(7, width),
        "v_weight": weight(100, width),
        "k_bias": randn(7),
    },
    "int8_linear": lambda rows, width: {
        "x": randn(*rows, width),
        "weight": torch.randint(-128, 128, (53, width), dtype=torch.int8),
        "scale": randn(53) / 64 / math.sqrt(width),
        "bias": randn(53),
    },
    "linear.steps": lambda rows, width: {
        "x": randn(*rows, width),
        "weight[0]": weight(53, width),
        "steps": "h = silu(x + a0); h * a1 + a2 * (col / 64 - row / 128)",
        "operands[0]": randn(53),
        "operands[1]": randn(*rows, 53),
        "operands[2]": randn(*rows[-1:], 1),
    },
    "int8_linear.steps": lambda rows, width: {
        "x": randn(*rows, width),
        **int8_weight("weight", 53, width),
        "steps": "x * a0",
        "operands[0]": randn(53),
        "format": "int8",
    },
    "gated_linear.steps": lambda rows, width: {
        "x": randn(*rows, width),
        **int8_weight("gate_weight", 53, width),
        **int8_weight("up_weight", 53, width),
        "steps": "sigmoid(x + a0) * y",
        "operands[0]": randn(53),
        "format": "int8",
    },
    "qkv_linear.steps": lambda rows, width: {
        "x": randn(*rows, width),
        **int8_weight("q_weight", 53, width),
        **int8_weight("k_weight", 39, width),
        **int8_weight("v_weight", 100, width),
        "q_steps": "x / 8",
        "k_steps": "x + a0",
        "v_steps": "x",
        "q_operands": (),
        "k_operands[0]": randn(1),
        "v_operands": (),
        "format": "int8",
    },
    "attention": lambda rows, width: {
        "query": randn(*(rows or (1,)), width),
        "key": randn(*rows[:-1], 37, width),
        "value": randn(*rows[:-1], 37, 20),
        "bias": randn(*rows[-1:], 37),
    },
    "attention.steps": lambda rows, width: {
        "query": randn(*(rows or (1,)), width),
        "key": randn(*rows[:-1], 37, width),
        "value": randn(*rows[:-1], 37, 20),
        **dict.fromkeys(("bias", "keep", "scale")),  # the schema has no defaults before a list
        "causal": False,
        "steps": "where(col - row > 20, -inf, x / (1 + abs(x) / 8) + a0 * (col / 32))",
        "operands[0]": randn(*rows[-1:], 37),
    },
    "attention.steps/dropout": lambda rows, width: {
        **MAKERS["attention"](rows, width),
        **dict.fromkeys(("keep", "scale")),
        "causal": False,
        "steps": "x",
        "operands": (),
        "seeds": torch.rand(*(rows or (1,)), 2),
        "dropout": 0.3,
    },
    "attention.sink": lambda rows, width: {
        **MAKERS["attention"](rows, width),
        "sink": 2 + randn(*rows[-2:-1], 1, 1) if len(rows) > 1 else 2 + randn(1),
    },
    "conv/dense": lambda rows, width: convolution(
        images(rows, min(width, 2100)), 37, min(width, 2100), 3, 3, padding=(1, 1)
    ),
    "conv/causal": lambda rows, width: convolution(
        images(rows, min(width, 2100)).flatten(2), min(width, 2100), 1, 4, padding=(3, 0)
    ),
    "conv.pointwise/gate": functools.partial(pointwise, mean=False),
    "conv.pointwise/mean": functools.partial(pointwise, mean=True),
    "conv.pooled": pooled_convolution,
    "conv.frozen_weight": lambda rows, width: {"weight": randn(*rows, width)},
    "conv.transposed": transposed_convolution,
    "conv.input_gradient": functools.partial(conv_gradient, of_input=True),
    "conv.weight_gradient": functools.partial(conv_gradient, of_input=False),
    "experts": experts,
    "state_space": state_space,
    "state_space.step": functools.partial(state_space, step=True),
    "gated_delta": gated_delta,
    "gated_delta.step": functools.partial(gated_delta, step=True),
    "rms_norm": lambda rows, width: {"x": randn(*rows, width), "weight": randn(width)},
    "add_rms_norm": lambda rows, width: {
        "x": randn(*rows, width),
        "residual": randn(*rows, width),
        "weight": randn(width),
    },
    "layer_norm": lambda rows, width: {
        "x": randn(*rows, width) + 3,
        "weight": randn(width),
        "bias": randn(width),
    },
    "add_layer_norm": lambda rows, width: {
        "x": randn(*rows, width),
        "residual": randn(*rows, width),
        "weight": randn(width),
    },
    "glu": lambda rows, width: {"gate": 3 * randn(*rows, width), "up": randn(*rows, width)},
    "rope": lambda rows, width: {
        "x": randn(*rows, 2 * width),
        "cos": randn(*rows[-1:], 2 * width),
        "sin": randn(*rows[-1:], 2 * width),
    },
    "rope.rounded": lambda rows, width: {
        "x": randn(*rows, 2 * width),
        "cos": randn(*rows[-1:], width),
        "sin": randn(*rows[-1:], width),
    },
    "reverse_cumsum": lambda rows, width: {"x": randn(*rows, width), "dim": 0},
    "discounted_cumsum": lambda rows, width: {
        "x": randn(*rows, width),
        "discount": torch.rand(*rows, width) * (torch.rand(*rows, width) > 0.1),
        "dim": -len(rows[-1:]) - 1,
        "initial": randn(width if rows else ()),
    },
    "cross_entropy": lambda rows, width: {
        "logits": 3 * randn(*rows, width + 1),
        "target": labels(rows, width + 1),
        "class_weight": torch.rand(width + 1) + 0.5,
        "label_smoothing": 0.1,
    },
    "linear_cross_entropy": lambda rows, width: {
        "x": randn(*rows, width),
        "weight": weight(211, width),
        "target": labels(rows, 211),
        "bias": randn(211),
        "softcap": 4.0,
    },
    "cross_entropy.steps": lambda rows, width: on_logits(MAKERS["cross_entropy"](rows, width)),
    "linear_cross_entropy.steps": lambda rows, width: on_logits(
        MAKERS["linear_cross_entropy"](rows, width)
    ),
}

NOT_IN_TRITON = [name for name in MAKERS if name.startswith(("conv.", "conv/dense"))]
NOT_IN_TRITON += ["attention.sink"]
_WIDEST = {"attention": 256, "rope": 2048, "norm": 16384}
WIDEST_ON_CUDA = {name: _WIDEST[kind] for name in MAKERS for kind in _WIDEST if kind in name}

LAYOUTS = {
    "transposed": layouts.transposed,
    "reversed axes": lambda x: (
        x.permute([*range(x.ndim)][::-1]).contiguous().permute([*range(x.ndim)][::-1])
    ),
    "sliced": layouts.sliced,
    "padded rows": functools.partial(layouts.padded, by=3),  # so that rows are not aligned
    "offset": layouts.offset,
    "expanded": layouts.expanded,
    "expanded last": lambda x: x[..., :1].expand(x.shape) if x.ndim else x,
    "channels last": lambda x: (
        x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    ),
}

each_op = pytest.mark.parametrize("name", MAKERS)
each_op_with_backward = pytest.mark.parametrize(
    "name", [name for name in MAKERS if catalog.find(name.partition("/")[0]).gradient]
)


class Spread:
    """A built-in op, called with each member of a list as an argument of its own."""

    def __init__(self, name):
        self._op = catalog.find(name.partition("/")[0])

    def __call__(self, **arguments):
        return self._op(**gathered(arguments))

    def reference(self, **arguments):
        return self._op.reference(**gathered(arguments))

    def __getattr__(self, name):
        return getattr(self._op, name)


def make(name, rows=(2, 11), width=40, dtype=torch.float32):
    if name in NOT_IN_TRITON and helpers.launches is not None:
        pytest.skip("cuDNN keeps it")
    return examples.converted(MAKERS[name](rows, width), dtype)


def floats_in(arguments):
    return [k for k, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]


def trainable_in(arguments):
    """The kernels have no gradient for these: eager has none, or the reference serves."""
    fixed = ("class_weight", "cos", "sin", "seeds", *["operands[0]"] * ("target" in arguments))
    return [key for key in floats_in(arguments) if key not in fixed]


def choices(name):
    """The usual arguments, and those with each other choice. Some ops have no choices."""
    others = [
        make(name) | {parameter.name: choice}
        for parameter in Spread(name).spec.parameters
        for choice in parameter.choices + (None,) * parameter.optional
    ]
    return [make(name), *others]
