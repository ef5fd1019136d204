"""The ways in which a weight may be stored. Importing a format's module declares it."""

from mylib.kernels.product.formats import floats  # noqa: I001  (first, so that it is asked last)
from mylib.kernels.product.formats import activations, bnb, float8, int4, int8, table4, tiled4
from mylib.kernels.product.formats.table import (
    Layer,
    anchors,
    layers_at,
    named,
    objections_at,
    parts,
    stored,
    why_not_built,
)

__all__ = [
    "Layer",
    "activations",
    "anchors",
    "bnb",
    "float8",
    "floats",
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
]
