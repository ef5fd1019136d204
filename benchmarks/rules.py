"""Shapes at the edges of the kernels' rules, under `mylib.select="rules"` and beside Inductor."""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, randn

import mylib
from benchmarks import models
from benchmarks.case import Case
from benchmarks.results import merge_row
from mylib.tools.bench.race import race

Shapes = Iterator[tuple[str, Callable[[], Case]]]
RULES = {"mylib.select": "rules"}
MODELS = ("resnet50", "mobilenetv3", "convnext", "vocoder", "bert", "u-net")


def _convolution(
    image: tuple[int, ...], filters: tuple[int, ...], function: Any, **how: int
) -> Case:
    x = randn(image).movedim(1, -1).contiguous().movedim(-1, 1)
    return Case(partial(function, **how), (x, randn(filters) / math.sqrt(math.prod(filters[1:]))))


def convolutions() -> Shapes:
    dense = {
        "stem": ((1, 3, 224, 224), (32, 3, 3, 3), {"stride": 2, "padding": 1}),
        "patches": ((4, 3, 224, 224), (192, 3, 16, 16), {"stride": 16}),
        "one-filter": ((1, 64, 128, 128), (1, 64, 3, 3), {"padding": 1}),
        "16-filters": ((2, 16, 128, 128), (16, 16, 3, 3), {"padding": 1}),
        "few-pixels": ((1, 512, 4, 4), (512, 512, 3, 3), {"padding": 1}),
        "batch": ((32, 64, 14, 14), (128, 64, 1, 1), {}),
        "dilation-6": ((1, 256, 33, 33), (64, 256, 3, 3), {"padding": 6, "dilation": 6}),
        "dilation-36": ((1, 256, 33, 33), (64, 256, 3, 3), {"padding": 36, "dilation": 36}),
        "groups-of-4": ((1, 128, 56, 56), (128, 4, 3, 3), {"padding": 1, "groups": 32}),
        "groups-of-32": ((1, 256, 28, 28), (256, 32, 3, 3), {"padding": 1, "groups": 8}),
        "multiplier": ((2, 24, 33, 33), (384, 1, 5, 5), {"padding": 2, "groups": 24}),
    }
    for name, (image, filters, how) in dense.items():
        yield f"conv-{name}", partial(_convolution, image, filters, F.conv2d, **how)
    windows = [(3, 1, 1), (3, 2, 1), (7, 1, 1), (8, 8, 1), (3, 1, 24), (13, 1, 1), (31, 1, 1)]
    for channels, (taps, stride, dilation) in [*itertools.product([96], windows), (3, windows[0])]:
        how = {"stride": stride, "dilation": dilation, "padding": (taps - 1) // 2 * dilation}
        sizes = (2, channels, 96, 96), (channels, 1, taps, taps)
        name = f"depthwise-{channels}-taps-{taps}-stride-{stride}-dilation-{dilation}"
        yield name, partial(_convolution, *sizes, F.conv2d, groups=channels, **how)
    for name, groups in (("dense", 1), ("depthwise", 128)):
        sizes_1d = (1, 128, 8000), (128, 128 // groups, 3)
        how = {"dilation": 512, "padding": 512, "groups": groups}
        yield f"conv1d-{name}-dilation-512", partial(_convolution, *sizes_1d, F.conv1d, **how)
    for taps, stride in ((2, 2), (4, 2), (3, 4)):
        sizes = (1, 128, 32, 32), (128, 64, taps, taps)
        case = partial(_convolution, *sizes, F.conv_transpose2d, stride=stride)
        yield f"transposed-taps-{taps}-stride-{stride}", case


def _linear(rows: int, depth: int, width: int, dtype: torch.dtype, input_major: bool) -> Case:
    weight = (randn(depth, width).T if input_major else randn(width, depth)) / math.sqrt(depth)
    return Case(F.linear, (randn(rows, depth).to(dtype), weight.to(dtype)))


def linears() -> Shapes:
    sizes = [(1, 4096, 4096), (9, 128, 128), (4096, 32, 512), (4096, 512, 32), (1024, 384, 384)]
    for size, dtype in itertools.product(sizes, (torch.float32, torch.bfloat16)):
        name = "linear-{}x{}x{}-".format(*size) + str(dtype).removeprefix("torch.")
        yield name, partial(_linear, *size, dtype, False)
    for dtype in (torch.float32, torch.bfloat16):
        name = f"linear-input-major-{str(dtype).removeprefix('torch.')}"
        yield name, partial(_linear, 128, 4096, 384, dtype, True)


def _attention(batch: int, queries: int, keys: int, width: int, dtype: torch.dtype) -> Case:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value)

    lengths = queries, keys, keys
    return Case(attend, tuple(randn(batch, 4, length, width).to(dtype) for length in lengths))


def attentions() -> Shapes:
    sizes = [
        (1, 1, 4096, 128),
        (1, 9, 2048, 64),
        (256, 4, 4, 16),
        (1, 1024, 4, 64),
        (1, 256, 256, 512),
    ]
    for size, dtype in itertools.product(sizes, (torch.float32, torch.bfloat16)):
        name = "attention-{}x{}x{}x{}-".format(*size) + str(dtype).removeprefix("torch.")
        yield name, partial(_attention, *size, dtype)


SHAPES = dict(itertools.chain(convolutions(), linears(), attentions()))


@torch.no_grad()
def run(name: str, seconds: float) -> dict[str, Any]:
    torch.compiler.reset()
    torch.manual_seed(0)
    case = (SHAPES.get(name) or models.CASES[name])()
    compile = partial(torch.compile, case.function, dynamic=False)
    functions = {"inductor": compile(), "mylib": compile(backend="mylib", options=RULES)}
    if name in MODELS:
        functions["auto"] = compile(backend="mylib")
    calls = {who: partial(function, *case.args) for who, function in functions.items()}
    times = {who: x.median_ms for who, x in race(name, calls, seconds).timings.items()}
    is_taken = name in MODELS or bool(
        mylib.explain(case.function, case.args, options=RULES).counts()
    )
    return {"ms": times, "is_taken": is_taken}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rules", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the rows whose names hold one of these")
    parser.add_argument("--json", type=Path, help="the file to merge the rows into")
    arguments = parser.parse_args()
    for name in (x for x in (*SHAPES, *MODELS) if any(w in x for w in arguments.words or [""])):
        row = run(name, 5.0 if name in MODELS else 0.5)
        ratios = {who: round(row["ms"]["inductor"] / ms, 2) for who, ms in row["ms"].items()}
        print(name, ratios, "" if row["is_taken"] else "(declined)", flush=True)
        if arguments.json:
            merge_row(arguments.json, name, row)


if __name__ == "__main__":
    main()
