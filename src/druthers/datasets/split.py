"""Choosing validation prompts, so that no question is on both sides in any spelling."""

import numpy as np

from druthers.keys import Column, mixed, numbered
from druthers.readers.columns import Table


def held_out(samples: Table, rows: Column, paired: Column, share: float, seed: int) -> Column:
    """Which samples validate: that share of the questions with pairs, and of those without.

    One of each kind always stays for training.
    """
    question = numbered(samples["question"])
    used, has_pairs = np.zeros((2, len(question.first)), bool)
    used[question.number[rows]] = has_pairs[question.number[paired]] = True
    seeds = np.full(len(used), seed % 2**63)
    lots, held = mixed(samples["question"][question.first], seeds, seeds), np.zeros(len(used), bool)
    # An opening such as "Hi" can start most conversations, and must not take them all from training.
    sizes = np.bincount(question.number[rows], minlength=len(used))
    lots[sizes > max(share * len(rows), 2 * np.median(sizes[used]))] = np.iinfo(np.uint64).max
    for kind in (np.flatnonzero(has_pairs), np.flatnonzero(used & ~has_pairs)):
        drawn = kind[np.argsort(lots[kind], kind="stable")]
        held[drawn[: min(round(share * len(kind)), len(kind) - 1)]] = True
    return held[question.number]
