"""Users' thumbs among a log's scores. Few runs have one, and where one does, it outranks a judge."""

import re
from typing import NamedTuple

import numpy as np

from druthers.errors import InputError
from druthers.keys import Column
from druthers.readers.columns import Table
from druthers.readers.options import ReadOptions
from druthers.readers.score_values import THUMB, Spelling, require_direction
from druthers.readers.table import Log
from druthers.readers.values import plain_name

THUMB_NAME = re.compile(
    r"thumb|(up|down)_?vote|^(like[ds]?|vote)$|(user|human)_?(feedback|rating|vote|score)"
)


class Thumbs(NamedTuple):
    values: Column  # for each sample: 1 for up, 0 for down, the mean of several, or NaN
    score_names: set[str]  # the scores that consist of thumbs alone


def split_thumbs(log: Log, scores: Table, options: ReadOptions) -> tuple[Table, Thumbs]:
    """The scores that are not thumbs, and the thumbs.

    A score is a thumb if it is spelled as one, or is binary and either has a thumb's name or is the one
    that `--field thumb` names. Where it has both 1 and −1, a 0 is no vote.
    """
    sample_count, mapped_name = len(log.located.samples), options.mapping.get("thumb")
    is_removed, values = np.zeros(len(scores), bool), np.full(len(scores), np.nan)
    score_names = set[str]()
    for name, rows in _group_by_name(log, scores).items():
        is_mapped = bool(mapped_name) and (name == THUMB or plain_name(name) == plain_name(mapped_name or ""))
        if mapped_name == "" or (options.weights and name not in options.weights and not is_mapped):
            is_removed[rows] = name == THUMB
            continue
        logged, spellings, sample_rows = (scores[column][rows] for column in ("value", "spelling", "sample"))
        is_binary = np.isin(logged, (-1, 0, 1))
        if is_mapped and not is_binary.all():
            index = int(is_binary.argmin())
            location = log.located.place(int(sample_rows[index]))
            cause = f"`{mapped_name}` is {logged[index]:g}, which is not a thumb"
            raise InputError(location, cause, "Give up or down, true or false, 1 or 0, or 1 or -1")
        is_sparse_vote = len(rows) < sample_count and set(np.unique(logged).tolist()) == {-1, 1}
        if is_binary.all() and (is_mapped or is_sparse_vote or THUMB_NAME.search(plain_name(name))):
            is_thumb = np.ones(len(rows), bool)
        else:
            is_thumb = spellings == Spelling.THUMB
        if is_thumb.any():
            if not (options.weights or is_mapped):
                require_direction(log.located.place(int(sample_rows[0])), name)
            is_abstention = (logged == 0) & (spellings == Spelling.NUMBER) & (logged == -1).any()
            is_up = (logged == 1) != (options.weights.get(name, 1) < 0)
            values[rows] = np.where(is_thumb & ~is_abstention, is_up, np.nan)
        if is_thumb.all():
            score_names.add(name)
        is_removed[rows] = is_thumb | (name == THUMB)  # a column of that name may hold stars or comments
    has_value = ~np.isnan(values)
    samples = scores["sample"][has_value]
    with np.errstate(invalid="ignore"):
        means = np.bincount(samples, values[has_value], sample_count) / np.bincount(
            samples, None, sample_count
        )
    if score_names and mapped_name:
        log.found_fields.add("thumb")
    return scores[~is_removed] if is_removed.any() else scores, Thumbs(means, score_names)


def _group_by_name(log: Log, scores: Table) -> dict[str, Column]:
    """The rows of `scores` under each name, whatever their judge."""
    codes: dict[str, list[int]] = {}
    for (name, _, _), code in log.metrics.items():
        codes.setdefault(name, []).append(code)
    groups = {name: np.isin(scores["metric"], np.array(own, np.uint64)) for name, own in codes.items()}
    return {name: np.flatnonzero(mask) for name, mask in groups.items() if mask.any()}
