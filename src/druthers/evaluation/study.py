"""What a comparison of policies reports."""

from typing import Literal

import msgspec

from druthers.evaluation.results import Comparison, Evaluation, Interval, Verdict
from druthers.records import Result


class Shown(msgspec.Struct):
    policy: str
    text: str
    about: str  # its scores, and whether it was cut off


class Example(msgspec.Struct):
    prompt: str
    answers: list[Shown]


class Check(msgspec.Struct):
    name: str
    policy: str
    status: Literal["fired", "allowed", "passed", "not_run"]
    finding: str
    remedy: str = ""
    examples: list[Example] = []


class TrainingFigures(msgspec.Struct, kw_only=True):
    steps: int
    steps_to_converge: int | None
    final_validation_loss: float | None
    best_validation_loss: float | None
    seconds: float
    peak_megabytes: float | None
    trainable_parameters: int
    adapter_megabytes: float
    tokens_per_second: float


class Profile(msgspec.Struct, kw_only=True):
    prompts: int
    answers: int
    metrics: dict[str, Interval | None]
    changes: dict[str, Interval | None]  # from the baseline, on shared prompts
    unavailable: dict[str, str]  # why a metric is null
    adapter: str | None
    training: TrainingFigures | None = None


class Ruling(msgspec.Struct):
    policy: str
    verdict: Verdict
    reason: str


class Study(Result, kw_only=True):
    baseline: str
    confidence: float
    verdicts: list[Ruling]
    head_to_head: list[Comparison]  # each other rival against the one with the highest estimate
    policies: dict[str, Profile]
    checks: list[Check]
    examples: list[Example]
    evaluation: Evaluation | None  # none without judge scores
    report: str | None = None

    @property
    def ships(self) -> bool:
        """What `--gate` tests."""
        return {ruling.verdict for ruling in self.verdicts} == {"ship"}
