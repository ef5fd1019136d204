"""Random elementwise functions, as Python text.

None has a pole or a jump, since no bound on rounding errors holds at those.
"""

import re

UNARY = (
    "{}.relu()",
    "{}.abs()",
    "{}.tanh()",
    "{}.sigmoid()",
    "(-{})",
    "({} * 0.7)",
    "({} / 3)",
    "(1.5 - {})",
    "{}.tanh().square()",
    "{}.clamp(-1.0, 2.0)",
    "({}.abs() + 1).log()",
    "({}.square() + 1).rsqrt()",
    "{}.tanh().exp()",
    "{}.erf()",
    "F.silu({})",
    "F.gelu({})",
    "F.elu({})",
    "F.softplus({})",
    "F.hardtanh({})",
    "F.leaky_relu({}, 0.2)",
    "{}.atan()",  # no primitive
    "({0} * torch.sigmoid(1.702 * {0}))",
)
POSITIONAL = (
    "{}.tril(1)",
    "({0} + (torch.arange({1}.shape[-1]) / 16).to({1}.dtype))",
    "{0}.masked_fill(torch.arange({1}.shape[-2])[:, None] > torch.arange({1}.shape[-1]) + 2, -1.0)",
)
BINARY = (
    "({} + {})",
    "({} - {})",
    "({} * {}.tanh())",
    "({} / ({}.abs() + 1))",
    "torch.maximum({}, {})",
    "torch.add({}, {}, alpha=0.5)",
)
WITH_AN_OPERAND = ("({} * {})", "({1} - {0})", *BINARY)


def filled(spelling, rng):
    """With each `STEPS(value, operand, ...)` written out."""

    def write(call):
        value, *operands = call[1].split(", ")
        return _of(value, operands, rng, rng.randint(1, 3))

    return re.sub(r"STEPS\(([\w, ]+)\)", write, spelling)


def _of(value, operands, rng, depth):
    if depth == 0:
        return value
    inner, kind = _of(value, operands, rng, depth - 1), rng.random()
    if kind < 0.2:
        return rng.choice(BINARY).format(inner, _of(value, operands, rng, depth - 1))
    if kind < 0.5 and operands:
        operand = rng.choice(("{}", rng.choice(UNARY))).format(rng.choice(operands))
        return rng.choice(WITH_AN_OPERAND).format(inner, operand)
    if kind < 0.55 and operands:
        return f"torch.where({rng.choice(operands)} > 0, {inner}, 0.5)"
    return rng.choice(POSITIONAL if kind > 0.88 else UNARY).format(inner, value)
