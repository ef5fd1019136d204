"""The ways in which a weight may be stored. Importing a format's module declares it."""

from mylib.kernels.matmul.formats import floats  # noqa: I001  (first, so that it is asked last)
from mylib.kernels.matmul.formats import activations, bnb, float8, gguf, int4, int8, table4, tiled4
from mylib.kernels.matmul.formats.declaration import added
from mylib.kernels.matmul.formats.record import Layer
from mylib.kernels.matmul.formats.table import (
    anchors,
    in_triton,
    layers_at,
    named,
    objections_at,
    parts,
    stored,
    why_not_built,
    why_not_in_triton,
)

__all__ = [
    "Layer",
    "activations",
    "added",
    "anchors",
    "bnb",
    "float8",
    "floats",
    "gguf",
    "in_triton",
    "int4",
    "int8",
    "layers_at",
    "named",
    "objections_at",
    "parts",
    "stored",
    "table4",
    "tiled4",
    "why_not_built",
    "why_not_in_triton",
]
