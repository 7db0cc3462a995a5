"""What `build` and `inspect` return."""

import msgspec

from druthers.datasets.analysis import PairAnalysis
from druthers.records import Result


class BuildResult(Result):
    out: str
    runs: int
    prompts: int
    format: str
    rows: dict[str, dict[str, int]]  # by split, then by dataset
    pairs: PairAnalysis
    dropped: dict[str, int]
    notes: list[str]
    context_turns: int = 0  # assistant turns that no score covers


class Finding(msgspec.Struct):
    name: str
    pairs: int
    problem: str
    remedy: str
    examples: list[str] = []  # places


class Inspection(Result):
    path: str
    report: str
    rows: dict[str, int]  # by split
    prompts: int
    pairs: PairAnalysis
    faults: dict[str, int]  # the pairs that fail each check
    findings: list[Finding]
