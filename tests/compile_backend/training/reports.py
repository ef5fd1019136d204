"""What the training tests read from a report."""


def both(*names):
    return {f"mylib::{name}{suffix}" for name in names for suffix in ("", "_backward")}


def reasons(report, op):
    return " ".join(d.reason for d in report.decisions if d.op == f"mylib::{op}")
