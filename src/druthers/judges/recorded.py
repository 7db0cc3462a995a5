"""Votes as rows keep them."""

from collections.abc import Sequence

import numpy as np

from druthers.judges.panel import Votes, sign
from druthers.readers.pairwise import Duel
from druthers.records import Row

WORDS = {1: "a", -1: "b", 0: "tie"}


def recorded_judges(duels: Sequence[Duel]) -> list[str]:
    return list(dict.fromkeys(judge for duel in duels for judge in duel.verdicts))


def recorded_votes(duels: Sequence[Duel], judges: list[str]) -> Votes:
    absent = [np.nan]
    given = [[duel.verdicts.get(judge, absent) for judge in judges] for duel in duels]
    leans = np.array([[(each[0], each[-1]) for each in row] for row in given], float)
    ordered = np.array([any(len(row[n]) == 2 for row in given) for n in range(len(judges))], bool)
    return Votes(judges, leans.reshape(len(duels), len(judges), 2), ordered)


def verdict_fields(votes: Votes) -> list[Row]:
    """For each pair, what its row has as `verdicts`."""
    return [
        {
            judge: [WORDS.get(side) for side in sides[: 1 + ordered]]
            for judge, sides, ordered in zip(votes.judges, pair, votes.ordered.tolist(), strict=True)
        }
        for pair in sign(votes.leans).tolist()
    ]
