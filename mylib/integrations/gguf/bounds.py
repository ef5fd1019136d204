"""Checking the lengths in a header, which `gguf`'s reader trusts."""

from __future__ import annotations

import itertools
import math
import mmap
import struct
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType as Kind

MOST_KEYS, MOST_TENSORS = 1024, 16384
MOST_STRINGS = 1 << 22  # in all lists. The largest vocabularies have an eighth of that
MOST_TEXT = 1 << 24  # bytes in one string
LONGEST_SHORT_LIST = 256

_VERSIONS = 2, 3
_WIDTHS = {kind: np.dtype(x).itemsize for kind, x in gguf.GGUFReader.gguf_scalar_to_np.items()}
_LENGTH = struct.Struct("<Q")
_CUT_SHORT = "it ends within its header, so it is truncated or damaged"


class BadFile(Exception):
    """The message completes "Cannot load the file: ..."."""


class Header(NamedTuple):
    long_lists: dict[int, int]
    """Where each begins, and its bytes."""
    found: dict[bytes, int]
    """The index of each token that was looked for."""


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at, self._strings = data, 0, 0

    def skip(self, count: int) -> None:
        self.at += count
        if self.at > len(self.data):
            raise BadFile(_CUT_SHORT)

    def number(self, size: int, most: float = math.inf, of: str = "") -> int:
        self.skip(size)
        value = int.from_bytes(self.data[self.at - size : self.at], "little")
        if value > most:
            raise BadFile(f"its header claims {value:,} {of}, and at most {most:,} are read")
        return value

    def text(self, longest: int = MOST_TEXT) -> bytes:
        length = self.number(8, longest, "bytes in a string")
        self.skip(length)
        return self.data[self.at - length : self.at]

    def skip_values(self, kind: int, count: int) -> None:
        if kind in _WIDTHS:
            return self.skip(count * _WIDTHS[Kind(kind)])
        if kind != Kind.STRING:
            raise BadFile(f"its header has a value of the type {kind}, which cannot be read")
        self.find_among(count, frozenset())
        return None

    def find_among(self, count: int, wanted: frozenset[bytes]) -> dict[bytes, int]:
        """Passes so many strings."""
        self._strings += count
        if self._strings > MOST_STRINGS:
            raise BadFile(f"its header claims over {MOST_STRINGS:,} strings")
        data, at, found, lengths = self.data, self.at, {}, set(map(len, wanted))
        try:
            for index in range(count):
                [length] = _LENGTH.unpack_from(data, at)
                at += 8 + length
                if length in lengths and (text := data[at - length : at]) in wanted:
                    found[text] = index
        except (struct.error, OverflowError):
            raise BadFile(_CUT_SHORT) from None
        self.skip(at - self.at)
        return found


def check(path: Path, wanted: frozenset[bytes]) -> Header:
    """Raises `BadFile` unless every value and every tensor lies within the file."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise BadFile("it is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _check(_Cursor(data), wanted)


def _check(cursor: _Cursor, wanted: frozenset[bytes]) -> Header:
    cursor.skip(4)
    if (version := cursor.number(4)) not in _VERSIONS:
        is_swapped = version >> 24 in _VERSIONS
        raise BadFile("it is big-endian" if is_swapped else f"its version is {version}, not 2 or 3")
    tensors = cursor.number(8, MOST_TENSORS, "tensors")
    header, alignment = Header({}, {}), gguf.GGUF_DEFAULT_ALIGNMENT
    for _ in range(cursor.number(8, MOST_KEYS, "keys")):
        key, kind, start = cursor.text(1 << 16), cursor.number(4), cursor.at
        if kind == Kind.ARRAY:
            kind, count = cursor.number(4), cursor.number(8)
            if key == b"tokenizer.ggml.tokens" and kind == Kind.STRING:
                header.found.update(cursor.find_among(count, wanted))
            else:
                cursor.skip_values(kind, count)
            if count > LONGEST_SHORT_LIST or kind == Kind.STRING:
                header.long_lists[start] = cursor.at - start
        elif kind == Kind.STRING:
            cursor.text()
        elif key == b"general.alignment" and kind == Kind.UINT32:
            alignment = cursor.number(4)
        else:
            cursor.skip_values(kind, 1)
    if alignment < 8 or alignment.bit_count() != 1:
        raise BadFile(f"its alignment of {alignment} is no power of two from 8 on")
    extents = sorted(_extent(cursor, alignment) for _ in range(tensors))
    for (_, end, name), (start, _, other) in itertools.pairwise(extents):
        if end > start:
            raise BadFile(f"its tensors {name} and {other} overlap")
    needed = extents[-1][1] + cursor.at + -cursor.at % alignment if extents else 0
    if needed > len(cursor.data):
        raise BadFile(
            f"it has {len(cursor.data):,} bytes where its tensors need {needed:,}, "
            "so it is truncated or damaged"
        )
    return header


def _extent(cursor: _Cursor, alignment: int) -> tuple[int, int, str]:
    name = cursor.text(256).decode(errors="replace")
    sizes = [cursor.number(8) for _ in range(cursor.number(4, 4, "axes"))]
    kind, start = cursor.number(4), cursor.number(8)
    if kind not in gguf.GGML_QUANT_SIZES:
        raise BadFile(f"{name} has the type {kind}, which this release of gguf does not know")
    block, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]
    if not sizes or 0 in sizes or sizes[0] % block:
        raise BadFile(f"the sizes {sizes} of {name} do not make whole blocks of {block}")
    if start % alignment:
        raise BadFile(f"{name} is not aligned")
    return start, start + math.prod(sizes) // block * nbytes, name
