"""The ways in which a weight may be stored. Importing a format's module declares it."""

from mylib.kernels.product.formats import floats, int8
from mylib.kernels.product.formats.table import Stored, named, parts, stored

__all__ = ["Stored", "floats", "int8", "named", "parts", "stored"]
