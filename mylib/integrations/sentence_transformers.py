"""sentence-transformers: `encode`, `predict` and their variants all call `forward`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mylib.integrations.entries import Entry

_SHORT, _LONG = "a " * 12, "a " * 30


def entries(model: Any) -> Iterator[Entry]:
    yield Entry(model)


def warm(model: Any) -> bool:
    batch = [_LONG, *[_SHORT] * 7]
    for texts in (batch, [_SHORT]):
        if hasattr(model, "predict"):
            model.predict([(_SHORT, text) for text in texts], show_progress_bar=False)
        else:
            model.encode(texts, show_progress_bar=False)
    if hasattr(model, "encode_query"):
        model.encode_document(batch, show_progress_bar=False)
        model.encode_query(_SHORT, show_progress_bar=False)
    return True
