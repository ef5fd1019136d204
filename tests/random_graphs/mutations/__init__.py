"""Edits that can land on any operand or inner value of any spelling.

Each changes the program that it is given, and may leave one that eager refuses: the builder then
draws again. So a mutation need not know which writes autograd allows or which shapes agree.
"""

from tests.random_graphs.mutations import (
    aliases,
    boundary,
    casts,
    modes,
    numbers,
    slices,
    strides,
    writes,
)
from tests.random_graphs.mutations.editing import Mutation

# The order decides which program a seed gives.
MUTATIONS = [
    value
    for module in (aliases, writes, casts, slices, strides, modes, boundary, numbers)
    for value in vars(module).values()
    if isinstance(value, Mutation)
]
