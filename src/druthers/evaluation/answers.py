"""Judged answers as columns. The prompt is the statistical unit, so draws are averaged within it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]


class Slice(NamedTuple):
    field: str
    value: str
    within: Mask


@dataclass(frozen=True)
class Answers:
    """Each array has one entry per answer, NaN where there is none."""

    policies: list[str]  # those known only by their log-probabilities have no answers
    policy: Ints
    prompt: Ints  # numbered from 0
    score: Floats
    length: Floats  # log(1 + characters)
    label: Floats
    logged: Mask  # from the logs, which are all of one policy
    log_ratios: dict[int, Floats] = field(default_factory=dict)  # by target: log p(target) − log p(logger)
    slices: list[Slice] = field(default_factory=list)
    one_judge: bool = True
    has_judge: bool = True  # without one, `score` is a constant
    batches: int = 0  # of `druthers label`, after each of which it gave a verdict

    @cached_property
    def prompts(self) -> int:
        return int(self.prompt.max()) + 1

    @cached_property
    def scored(self) -> Mask:
        return ~np.isnan(self.score)

    @cached_property
    def labelled(self) -> Mask:
        return self.scored & ~np.isnan(self.label)

    @cached_property
    def binary(self) -> bool:
        labels = self.label[self.labelled]
        return bool(((labels == 0) | (labels == 1)).all())

    @cached_property
    def logger(self) -> int | None:
        """The policy that wrote the logs."""
        return int(self.policy[self.logged.argmax()]) if self.logged.any() else None

    @cached_property
    def scores(self) -> Floats:
        """[policies, prompts]"""
        return self.cell_means(self.score, self.scored)

    @cached_property
    def labels(self) -> Floats:
        """[policies, prompts]"""
        return self.cell_means(self.label, self.labelled)

    def rows(self, policy: int, within: Mask) -> Ints:
        return np.flatnonzero((self.policy == policy) & within)

    def prompts_with(self, answers: Mask) -> Mask:
        """Which prompts have any of these answers."""
        return self.prompt_totals(np.flatnonzero(answers)) > 0

    def prompt_totals(self, rows: Ints, values: Floats | None = None) -> Floats:
        """`values` has one entry for each of `rows`. Without it, they are counted."""
        return np.bincount(self.prompt[rows], values, self.prompts).astype(float, copy=False)

    def prompt_means(self, rows: Ints, values: Floats) -> Floats:
        """`values` has one entry for each answer."""
        with np.errstate(invalid="ignore"):
            return self.prompt_totals(rows, values[rows]) / self.prompt_totals(rows)

    def cell_means(self, values: Floats, within: Mask) -> Floats:
        return np.stack([self.prompt_means(self.rows(n, within), values) for n in range(len(self.policies))])


def known(values: Floats) -> Mask:
    return ~np.isnan(values)
