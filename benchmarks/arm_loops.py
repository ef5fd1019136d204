"""The tiles' inner loops for AArch64, on llvm-mca's models of Neoverse cores. No cache is modelled.

The peak is what the same model gives for nothing but independent multiplies of the loop's kind.
"""

import argparse
import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.results import merge_row
from mylib.registry.cpp import toolchain
from mylib.registry.cpp.source import KIT

SOURCE = Path(__file__).with_suffix(".cpp")
CORES = {"neoverse-n1": ["dot"], "neoverse-v1": ["dot", "i8mm", "bf16"]}
LOOPS = {
    "float tile, unit depth stride": r"multiply_tile.*UnitE1",
    "float tile, unit column stride": r"multiply_tile.*UnitE2",
    "float tile, any strides": r"multiply_tile.*UnitE0",
    "convolution tile": r"multiply_windows",
    "integer tile": r"multiply_runs",
}
_MULTIPLY = re.compile(r"\s*(fmla|sdot|smmla)\s")


def assembly(compiler: str, features: list[str]) -> str:
    flags = [*toolchain.common_flags(), "-DCPU_CAPABILITY=DEFAULT", *toolchain.arm_flags(features)]
    includes = f"-I{KIT}", f"-I{Path(torch.__file__).parent / 'include'}"
    return subprocess.check_output(
        [compiler, *flags, *includes, "-Wno-psabi", "-S", "-o-", SOURCE], text=True
    )


def inner_loops(function: list[str]) -> Iterator[list[str]]:
    """Those without a branch of their own."""
    for end, line in enumerate(function):
        jump = re.fullmatch(r"\s*(?:b\.?\w\w|[ct]bn?z)\s.*?(\.L\w+)", line)
        if jump and f"{jump[1]}:" in function[:end]:
            body = function[function.index(f"{jump[1]}:") + 1 : end + 1]
            if not any(".L" in x for x in body[:-1]):
                yield [f"{jump[1]}:", *(x for x in body if not x.lstrip().startswith((".", "//")))]


def multiplies(loop: list[str]) -> list[str]:
    return [*filter(_MULTIPLY.match, loop)]


def rate(mca: str, core: str, loop: list[str]) -> float:
    """Multiplying instructions a cycle."""
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=200", "--json"]
    report = json.loads(subprocess.check_output(command, input="\n".join(loop), text=True))
    return 200 * len(multiplies(loop)) / report["CodeRegions"][0]["SummaryView"]["TotalCycles"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arm_loops", description=__doc__)
    parser.add_argument("--compiler", default=".arm/bin/g++", help="as .ci/arm installs it")
    parser.add_argument("--mca", default="llvm-mca", help="of LLVM 19 or later")
    parser.add_argument("--json", type=Path, help="the file to merge the rows into")
    arguments = parser.parse_args()
    for core, features in CORES.items():
        text, row = assembly(arguments.compiler, features), {}
        for name, symbol in LOOPS.items():
            [function] = re.findall(rf"(?ms)^(?-s:_Z\w*{symbol}\w*:$)(.*?)\.cfi_endproc", text)
            loop = max(inner_loops(function.splitlines()), key=lambda x: len(multiplies(x)))
            ours, peak = (rate(arguments.mca, core, x) for x in (loop, multiplies(loop)))
            kind = multiplies(loop)[0].split()[0]
            row[name] = {"instruction": kind, "rate": ours, "peak": peak}
            print(f"{core}, {name}: {ours:.2f} {kind} a cycle, {ours / peak:.0%} of {peak:.2f}")
        if arguments.json:
            merge_row(arguments.json, core, row)


if __name__ == "__main__":
    main()
