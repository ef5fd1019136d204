"""What a run found, and how much of it reached our ops."""

from collections import Counter, defaultdict

from mylib.registry.text import table
from tests.random_graphs.situations import MISHAPS, PATCHES, SITUATIONS
from tests.random_graphs.spellings import OPS

SEEDS_SHOWN = 20


class Summary:
    def __init__(self):
        self.programs = self.skipped = self.with_an_op = 0
        self.seconds = 0.0
        self.findings = defaultdict(list)
        self.inductors_own = defaultdict(list)
        self.fused = Counter()
        self.situations = {name: Counter() for name in SITUATIONS}

    def add(self, seed, verdict):
        self.programs += 1
        self.skipped += verdict.skipped
        self.with_an_op += bool(verdict.fused)
        self.seconds += verdict.seconds
        self.fused.update(name.removeprefix("mylib::") for name in verdict.fused)
        self.situations[verdict.situation].update(
            programs=1, fused=int(bool(verdict.fused)), met=int(verdict.met_its_mishap)
        )
        for kind in verdict.findings:
            self.findings[kind].append(seed)
        for kind in verdict.inductors_own:
            self.inductors_own[kind].append(seed)

    def progress(self):
        failed = {seed for seeds in self.findings.values() for seed in seeds}
        each = self.seconds / max(self.programs, 1)
        by_default = sum(self.situations[name]["programs"] for name in PATCHES)
        return (
            f"{self.programs} programs: {self.skipped} skipped, {self.with_an_op} with a fused op, "
            f"{by_default} under default options with Inductor, "
            f"{len(failed)} with a finding; {each:.2f} s of CPU each"
        )

    def __str__(self):
        ops = [(op, str(self.fused[op]), str(self.fused[f"{op}_backward"] or "")) for op in OPS]
        lines = [table([("op", "programs where it fused", "and its backward"), *ops]), ""]
        rows = [
            (name, str(x["programs"]), str(x["fused"]), str(x["met"]) if name in MISHAPS else "")
            for name, x in self.situations.items()
        ]
        lines += [table([("situation", "programs", "with a fused op", "that met it"), *rows]), ""]
        for title, kinds in (("Inductor's own", self.inductors_own), ("Finding", self.findings)):
            for kind, seeds in sorted(kinds.items()):
                shown = " ".join(map(str, sorted(seeds)[:SEEDS_SHOWN]))
                more = " ..." if len(seeds) > SEEDS_SHOWN else ""
                lines.append(f"{title}, {kind}: {len(seeds)} (seeds {shown}{more})")
        return "\n".join([*lines, self.progress()])
