"""peft's wrappers, which only hand a call on to the model that holds the adapters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mylib.integrations import libraries
from mylib.integrations.entries import Entry


def entries(model: Any) -> Iterator[Entry]:
    return libraries.entries(_adapted(model))


def warm(model: Any) -> bool:
    return libraries.try_to_warm(_adapted(model))


def _adapted(model: Any) -> Any:
    is_mixed = type(model).__name__ == "PeftMixedModel"
    return model.base_model.model if is_mixed else model.get_base_model()
