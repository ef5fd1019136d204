"""Bad GGUF files get one clear error."""

import random
import struct
import tracemalloc

import pytest
import torch

import mylib
from tests.integrations.gguf_models import gguf, random_model, written

HUGE = 1 << 62


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    torch.manual_seed(0)
    model = random_model("llama 3", num_hidden_layers=1)
    return written(tmp_path_factory.mktemp("good"), model).read_bytes()


@pytest.fixture
def load(tmp_path):
    def load(data):
        (file := tmp_path / "a \x1b[2J.gguf").unlink(missing_ok=True)
        file.write_bytes(data)
        return mylib.load_gguf(file)

    return load


def text(value):
    return struct.pack("<Q", len(value)) + value


def patched(data, after, skipped, layout, *values):
    """Writes so many bytes after a key or a tensor's name."""
    data = bytearray(data)
    struct.pack_into(layout, data, data.index(text(after)) + 8 + len(after) + skipped, *values)
    return bytes(data)


def key(name, value, layout="<I"):
    return lambda data: patched(data, name, 4, layout, value)


def header(*values, tensors=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, len(values)) + b"".join(values)


def listed(name, kind, count):
    return text(name) + struct.pack("<IIQ", 9, kind, count)


UP = b"blk.0.ffn_up.weight"
DAMAGES = {
    "empty": (lambda _: b"", "not a GGUF file"),
    "another format": (lambda _: b"PK\x03\x04" + bytes(100), "not a GGUF file"),
    "version 1": (lambda data: b"GGUF\1" + data[5:], "version is 1"),
    "big-endian": (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
    "a byte short": (lambda data: data[:-33], "truncated"),
    "countless tensors": (lambda _: header(tensors=HUGE), "tensors, and at most"),
    "a long key": (lambda _: header(struct.pack("<Q", HUGE)), "bytes in a string"),
    "a long list": (lambda _: header(listed(b"a", 0, HUGE)), "truncated"),
    "many strings": (lambda _: header(listed(b"a", 8, HUGE)), "strings"),
    "a long member": (lambda _: header(listed(b"a", 8, 2) + b"\xff" * 16), "truncated"),
    "nested lists": (lambda _: header(listed(b"a", 9, 1)), "type 9"),
    "a key twice": (lambda _: header(*2 * [listed(b"a", 0, 0)]), "damaged"),
    "no alignment": (lambda _: header(text(b"general.alignment") + b"\4" + bytes(7)), "alignment"),
    "no keys": (lambda _: header(), "architecture is None"),
    "an architecture": (
        lambda x: x.replace(text(b"llama"), text(b"\x1bamba")),
        "mylib loads llama",
    ),
    "many axes": (lambda x: patched(x, UP, 0, "<I", 1 << 30), "axes"),
    "huge sizes": (lambda x: patched(x, UP, 4, "<QQ", HUGE, HUGE), "overlap"),
    "half a block": (lambda x: patched(x, UP, 4, "<Q", 48), "whole blocks"),
    "swapped sizes": (lambda x: patched(x, UP, 4, "<QQ", 96, 64), r"sizes \[64, 96\], where"),
    "a type": (lambda x: patched(x, UP, 20, "<I", 999), "type 999"),
    "integers": (lambda x: patched(x, UP, 20, "<I", 24), "cannot decode"),
    "a far tensor": (lambda x: patched(x, UP, 24, "<Q", HUGE), "truncated"),
    "an odd place": (lambda x: patched(x, UP, 24, "<Q", 1), "not aligned"),
    "a lost tensor": (lambda x: x.replace(b"ffn_up", b"ffn_op"), "lacks the tensor blk.0.ffn_up"),
    "a stray tensor": (lambda x: x.replace(b"rope_freqs", b"rope_other"), "no place for its rope"),
    "many layers": (key(b"llama.block_count", 1 << 20), "tensors for 1048576 layers"),
    "a huge width": (key(b"llama.embedding_length", 1 << 24), "where its header's keys give"),
    "no heads": (key(b"llama.attention.head_count", 0), "head_count is 0"),
    "three key heads": (key(b"llama.attention.head_count_kv", 3), "do not fit"),
    "a NaN": (key(b"llama.rope.freq_base", float("nan"), "<f"), "freq_base is nan"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_file(name, good, load):
    damage, words = DAMAGES[name]
    load(good)  # which imports
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"^Cannot load .*gguf: .*{words}") as caught:
            load(damage(good))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert str(caught.value).isprintable()


def test_any_cut_or_changed_byte_in_the_header(good, load):
    draw, end = random.Random(0), good.index(b"output.weight") + 60
    for cut in range(0, end, 7):
        with pytest.raises(ValueError, match="Cannot load"):
            load(good[:cut])
    refused = 0
    for _ in range(200):
        data = bytearray(good)
        data[draw.randrange(end)] = draw.choice([0, 1, 0x80, 0xFF])
        try:
            assert load(data)(torch.tensor([[1, 2]])).logits.shape == (1, 2, 300)
        except ValueError as problem:
            refused += 1
            assert str(problem).startswith("Cannot load")
    assert 50 < refused < 200


def test_ends_of_turns_are_found_in_a_long_vocabulary(good, load):
    tokens = [b"%d" % index for index in range(300)]
    tokens[70] = b"<|im_end|>"
    added = listed(b"tokenizer.ggml.tokens", 8, 300) + b"".join(map(text, tokens))
    padding = -(len(added) + 32) % gguf.GGUF_DEFAULT_ALIGNMENT
    added += text(b"general.name") + struct.pack("<I", 8) + text(b"\xe9" * padding)
    [count] = struct.unpack_from("<Q", good, 16)
    model = load(good[:16] + struct.pack("<Q", count + 2) + added + good[24:])
    assert model.generation_config.eos_token_id == [2, 70]


def test_paths_that_are_no_file(tmp_path):
    for path in tmp_path, tmp_path / "none.gguf", "owner/name":
        with pytest.raises(FileNotFoundError, match="second argument"):
            mylib.load_gguf(path)
