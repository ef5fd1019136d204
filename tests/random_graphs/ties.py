"""Random jumps on values that tie, as Python text.

Each takes whole numbers through arithmetic that would give whole numbers again, were it not for
rounding. So the last bit decides at every element, and eager's is the right one.
"""

import re

# `v` and `o` are whole numbers, `s` is a square of one, and `c` a divisor with no exact reciprocal.
# Each expression comes with the value that it ties with.
TYING = (
    ("({v} / {c} * {c})", "{v}"),
    ("({v} * {c} / {c})", "{v}"),
    ("({v} * {c} / {c})", "{o}"),
    ("({v} / {c})", "({v} * (1 / {c}))"),
    ("({v} * {s} / ({s} * {s}).sqrt())", "{v}"),
    ("({v} / {s}.sqrt() * {s}.sqrt())", "{v}"),
    ("({v} * {s} / {s})", "{v}"),
    ("({v} * 0.1 * 10)", "{v}"),
    ("(10 * (0.1 * {v} + 0.1 * {o}))", "({v} + {o})"),
    ("({v} + 0.1 + {o} - 0.1)", "({o} + {v})"),
    ("({v} - 0.3 - ({o} - 0.3))", "({v} - {o})"),
    ("({v} * 0.3 * {o} / 0.3)", "({v} * {o})"),
    ("(({v} / {c}).half().to({v}.dtype) * {c})", "{v}"),
    ("(({v} / {c}).bfloat16().float() * {c})", "{v}.float()"),
    ("(({v} * 0.7).float() / 0.7)", "{v}.float()"),
)
COMPARISONS = (
    "({0} > {1})",
    "({0} <= {1})",
    "({0} == {1})",
    "({0} != {1})",
    "torch.where({0} >= {1}, 2.0, -1.0)",
)
JUMPS = (
    *2 * COMPARISONS,  # which steps can take
    "({0} - {1}).sign()",
    "{0}.floor()",
    "{0}.ceil()",
    "({0} + 0.5).round()",
    "{0}.to(torch.int32)",
    "torch.arange(7)[{0}.long() % 7]",
    "({0} - {1}).argmax(-1, keepdim=True)",
)
DIVISORS = (7, 13, 41, 255)


def filled(spelling, rng):
    """With each `TIES(value, other, square)` written out."""

    def write(call):
        v, o, s = call[1].split(", ")
        c = rng.choice(DIVISORS)
        sides = (side.format(v=v, o=o, s=s, c=c) for side in rng.choice(TYING))
        return f"{rng.choice(JUMPS).format(*sides)}.to({v}.dtype)"

    return re.sub(r"TIES\(([\w, ]+)\)", write, spelling)
