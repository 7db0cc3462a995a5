"""What a set of pairs looks like, whether just built or read from a file."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from druthers.keys import Column


class PairColumns(NamedTuple):
    gap: Column  # NaN where the file gives none
    source: Column
    task_type: Column
    chosen_length: Column  # of all the pairs, or of a sample
    rejected_length: Column


class Gaps(msgspec.Struct):
    min: float
    max: float
    mean: float
    median: float


class Lengths(msgspec.Struct):
    """Mean characters per side, and the share of pairs whose chosen side is the longer."""

    chosen: float
    rejected: float
    chosen_longer: float
    pairs: int  # that were measured


class Kept(msgspec.Struct):
    min_delta: float
    pairs: int


class PairAnalysis(msgspec.Struct):
    by_source: dict[str, int]
    by_task_type: dict[str, int]
    score_gaps: Gaps | None
    lengths: Lengths | None
    kept_by_min_delta: list[Kept]


def analyse(pairs: PairColumns, sources: Mapping[int, str], task_types: Mapping[int, str]) -> PairAnalysis:
    gaps, chosen, rejected = (
        np.sort(pairs.gap[~np.isnan(pairs.gap)]),
        pairs.chosen_length,
        pairs.rejected_length,
    )
    analysis = PairAnalysis(
        count_labels(pairs.source, sources), count_labels(pairs.task_type, task_types), None, None, []
    )
    if len(chosen):
        analysis.lengths = Lengths(
            float(chosen.mean()), float(rejected.mean()), float((chosen > rejected).mean()), len(chosen)
        )
    if len(gaps):
        analysis.score_gaps = Gaps(
            float(gaps[0]), float(gaps[-1]), float(gaps.mean()), float(np.median(gaps))
        )
        analysis.kept_by_min_delta = [
            Kept(least, len(gaps) - int(np.searchsorted(gaps, least)))
            for least in thresholds(float(gaps[-1]))
        ]
    return analysis


def thresholds(widest: float) -> Sequence[float]:
    """Round values up to the widest gap, on whatever scale the file uses."""
    unit = 10.0 ** (np.ceil(np.log10(widest)) - 1) if widest > 0 else 1
    return [
        least
        for step in (0.5, 1, 1.5, 2, 3, 4, 5, 7, 10)
        if (least := round(float(step * unit), 9)) <= widest
    ]


def count_labels(codes: Column, labels: Mapping[int, str]) -> dict[str, int]:
    distinct, counts = np.unique(codes, return_counts=True)
    counted = zip(map(labels.__getitem__, distinct.tolist()), counts.tolist(), strict=True)
    return dict(sorted(counted, key=lambda item: (-item[1], item[0])))
