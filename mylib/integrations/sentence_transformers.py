"""sentence-transformers: `encode`, `predict` and their variants all call `forward`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mylib.integrations import callers
from mylib.integrations.entries import Entry, compiled
from mylib.integrations.methods import Method

_ENCODE, _POOLED = ("encode", "_inference"), "sentence_embedding"
_SHORT, _LONG = "a " * 12, "a " * 30


def entries(model: Any) -> Iterator[Entry]:
    yield Entry(model, call=_forward)


def _forward(method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`encode` drops the tokens' embeddings. A graph that returned them could skip no padding."""
    caller = callers.receiver()
    is_encoding = caller.module.startswith("sentence_transformers.") and caller.function in _ENCODE
    if is_encoding and caller.variables.get("output_value") == _POOLED and len(args) == 1:
        return method.function(_pooled_alone, (method.__wrapped__, dict(args[0])), kwargs)
    return compiled(method, args, kwargs)


def _pooled_alone(forward: Any, features: dict[str, Any], /, **kwargs: Any) -> dict[str, Any]:
    """Each module adds its results to the features, so it gets a copy."""
    return {_POOLED: forward(dict(features), **kwargs)[_POOLED]}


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
