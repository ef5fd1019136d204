"""Finding a model's files, and mapping them into memory."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from mylib.integrations.gguf import bounds
from mylib.integrations.gguf.bounds import BadFile

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
# A file names one token that ends a text. A chat model may end its turn with another.
_ENDS_OF_TURNS = frozenset({b"<|eot_id|>", b"<|eom_id|>", b"<|im_end|>", b"<end_of_turn>"})


class Contents(NamedTuple):
    metadata: dict[str, Any]
    """Without long lists."""
    tensors: dict[str, gguf.ReaderTensor]
    ends_of_turns: list[int]


def find(path: str, name: str | None) -> list[Path]:
    """Each part of a split file, or the one file."""
    if name is None or Path(path).is_dir():
        paths = [*map(Path, _parts(str(Path(path, name or ""))))]
    else:
        from huggingface_hub import hf_hub_download

        paths = [Path(hf_hub_download(path, part)) for part in _parts(name)]
    for each in paths:
        if not each.is_file():
            hint = "A folder or a hub repository needs the file's name as a second argument."
            is_whole = name is None and len(paths) == 1
            raise FileNotFoundError(f"There is no file {str(each)!r}." + f" {hint}" * is_whole)
    return paths


def _parts(name: str) -> list[str]:
    if (split := _PART.fullmatch(name)) is None or int(split[2]) == 0:
        return [name]
    return [f"{split[1]}-{n:05}-of-{split[2]}.gguf" for n in range(1, int(split[2]) + 1)]


def read(paths: list[Path]) -> Contents:
    first = _read_part(paths[0])
    if (count := first.metadata.get("split.count") or 1) != len(paths):
        raise BadFile(f"it has {count} parts, whose names must end as in -00001-of-00003.gguf")
    for path in paths[1:]:
        try:
            tensors = _read_part(path).tensors
        except BadFile as problem:
            raise BadFile(f"its part {path.name} is bad: {problem}") from None
        if repeated := tensors.keys() & first.tensors.keys():
            raise BadFile(f"two of its parts have the tensor {min(repeated)}")
        first.tensors.update(tensors)
    return first


class _Reader(gguf.GGUFReader):
    """It passes over long lists. For a vocabulary, it would make a million NumPy arrays."""

    def __init__(self, path: Path, long_lists: dict[int, int]) -> None:
        self._long_lists = long_lists
        super().__init__(path, "c")  # a write goes to a private copy of its page

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY and orig_offs in self._long_lists:
            return self._long_lists[orig_offs], [], [], []
        return super()._get_field_parts(orig_offs, raw_type)


def _read_part(path: Path) -> Contents:
    header = bounds.check(path, _ENDS_OF_TURNS)
    try:
        reader = _Reader(path, header.long_lists)
        # Other texts, such as an author's name, need not be valid to run the model.
        unread = "general.", "tokenizer.chat_template", "quantize."
        metadata = {
            key: field.contents()
            for key, field in reader.fields.items()
            if key == "general.architecture" or not key.startswith(unread)
        }
    except (KeyError, ValueError) as problem:  # a name twice, or not in UTF-8
        raise BadFile(f"its header is damaged ({problem})") from None
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    return Contents(metadata, tensors, sorted(header.found.values()))
