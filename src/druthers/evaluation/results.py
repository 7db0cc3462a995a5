"""What an evaluation reports. `None` stands for a number that the data cannot support."""

from typing import Literal

import msgspec

from druthers.records import Result

Basis = Literal["own_labels", "borrowed", "judge_only"]
Mode = Literal["direct", "ips", "dr"]
Verdict = Literal["ship", "hold", "undecided"]


class Interval(msgspec.Struct):
    estimate: float
    low: float
    high: float


class Band(msgspec.Struct):
    """A policy's answers whose judge score is from `low` to `high`."""

    low: float
    high: float
    answers: int
    labelled_prompts: int
    mean_score: float | None  # of the labelled ones
    mean_label: float | None


class JudgeUse(msgspec.Struct):
    explained: float  # the share of the labels' variance that the calibrated judge predicts
    effective_labels: float  # how many labels would give this precision with no judge


class Overlap(msgspec.Struct):
    """How well the logs cover a policy."""

    rows: int
    skipped_rows: int  # for want of a log-probability
    prompts: int
    effective_size: float
    effective_labels: float
    mean_weight: float
    unseen: float
    heaviest: list[tuple[float, float]]  # a share of the prompts, and the most weight that they hold


class PolicyValue(msgspec.Struct, kw_only=True):
    estimate: float | None
    low: float | None
    high: float | None
    basis: Basis
    estimator: Mode
    judge_mean: float | None
    prompts: int  # those with a judge score
    labels: int  # labelled prompts
    judge_failures: int  # rows
    missing_prompts: int  # answered by another policy, and not by this one
    note: str
    calibration: list[Band]
    outside_labelled_range: float | None  # the share of its judge scores
    judge_use: JudgeUse | None
    overlap: Overlap | None


class Comparison(msgspec.Struct, kw_only=True):
    policy: str
    baseline: str
    difference: float | None
    low: float | None
    high: float | None
    confidence: float
    prompts: int
    verdict: Verdict
    reason: str
    labels_needed: int | None  # more prompts to label, where that is likely to decide it
    judge_favour: Interval | None  # how much lower than the baseline it is labelled, at one judge score


class SliceValues(msgspec.Struct):
    field: str
    value: str
    prompts: int
    policies: dict[str, Interval | None]
    differences: dict[str, Interval | None]  # from the baseline; the slices share the error rate


class Skipped(msgspec.Struct):
    reason: Literal["placeholder", "unmatched_label", "no_logprob"]
    rows: int
    first: list[str]  # the file and line of the first few
    detail: str


class Evaluation(Result, kw_only=True):
    mode: Mode
    confidence: float
    policies: dict[str, PolicyValue]
    comparisons: list[Comparison]
    slices: list[SliceValues]
    skipped: list[Skipped] = []
    notes: list[str] = []  # about the input
    report: str | None = None

    @property
    def ships(self) -> bool:
        """What `--gate` tests: there is a comparison, and every one says ship."""
        return {comparison.verdict for comparison in self.comparisons} == {"ship"}
