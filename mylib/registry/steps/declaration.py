"""Adding a user's primitives, and what running them proves at declaration."""

import torch

from mylib.registry.errors import DeclarationError
from mylib.registry.steps import primitives
from mylib.registry.steps.expression import OPERANDS
from mylib.registry.steps.meaning import evaluate
from mylib.registry.steps.primitives import Primitive


def add_primitives(*added: Primitive) -> None:
    """Steps may now call these, and are found with them. A name of your own is replaced."""
    with primitives.undone_on_error():
        primitives.declare(*added)
        for primitive in added:
            _prove(primitive)


def _prove(primitive: Primitive) -> None:
    """Raises unless the meaning is elementwise, and the gradients are autograd's."""
    name, inputs = primitive.name, ["x", *OPERANDS[: primitive.arity - 1]]
    steps = f"{name}({', '.join(inputs)})"
    with torch.inference_mode(False), torch.enable_grad():
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(4, 64, generator=generator, dtype=torch.float64, device="cpu")
        upstream, *args = (row.clone().requires_grad_() for row in noise[: len(inputs) + 1])
        try:
            (whole,) = evaluate(steps, args[0], args[1:])
            (part,) = evaluate(steps, args[0][5:9], [x[5:9] for x in args[1:]])
            if primitive.gradients is not None:
                stated = evaluate(steps, args[0], args[1:], inputs, g=upstream)[1:]
        except Exception as problem:
            raise DeclarationError(f"{name}: it fails on samples ({problem}).") from problem
        if not torch.allclose(whole[5:9], part, equal_nan=True):
            raise DeclarationError(f"{name}: its meaning is not elementwise.")
        if primitive.gradients is None or not whole.requires_grad:
            return
        true = torch.autograd.grad(whole, args, upstream, materialize_grads=True)
    for formula, ours, theirs in zip(primitive.gradients, stated, true, strict=True):
        if not torch.allclose(ours[theirs.isfinite()], theirs[theirs.isfinite()]):
            raise DeclarationError(f"{name}: `{formula}` is not the gradient of its meaning.")
