"""Which answers meet which, and the scores that their verdicts give."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from druthers.errors import InputError
from druthers.judges.kinds import require_prompt
from druthers.judges.panel import Floats
from druthers.judges.ranking import rank
from druthers.readers.sample_rows import get_field
from druthers.records import Missing, Sample, as_transcript, digest

MOST_RIVALS = 32  # every two of them meet twice
NO_VERDICT = Missing("no_verdict", "a verdict on it is missing")


class Outcome(NamedTuple):
    scores: list[float | Missing]  # of each answer
    in_cycle: list[bool]  # of each pair


class RoundRobin:
    """Every two different answers to a prompt meet."""

    def __init__(self, answers: Sequence[Sample]) -> None:
        prompts: dict[str, dict[str, list[int]]] = {}
        for index, answer in enumerate(answers):
            asked = digest([require_prompt(answer), get_field(answer.fields, "context")])
            prompts.setdefault(asked, {}).setdefault(as_transcript(answer.response), []).append(index)
        self._count, self._groups = len(answers), [list(texts.values()) for texts in prompts.values()]
        if len(largest := max(self._groups, key=len)) > MOST_RIVALS:
            cause = f"this prompt has {len(largest):,} different answers, and at most {MOST_RIVALS} can meet"
            raise InputError(
                answers[largest[0][0]].location, cause, "Give fewer, or score them one at a time"
            )
        self.pairs = [(a[0], b[0]) for group in self._groups for a, b in combinations(group, 2)]
        # Ranks among different rivals are not comparable, and `build` tells them apart by the judge's name.
        self.scale = f"ranks in {digest([[asked, *texts] for asked, texts in prompts.items()])[:6]}"

    def outcome(self, verdicts: Floats) -> Outcome:
        outcome = Outcome([Missing("no_rival", "its prompt has no different answer")] * self._count, [])
        for group in (group for group in self._groups if len(group) > 1):
            table, above = np.zeros((len(group), len(group))), np.triu_indices(len(group), 1)
            table[above] = verdicts[len(outcome.in_cycle) :][: len(above[0])]
            scores, in_cycle = rank(table - table.T)
            outcome.in_cycle.extend((in_cycle[above] & (table[above] != 0)).tolist())
            for same, score in zip(group, scores.tolist(), strict=True):
                for index in same:
                    outcome.scores[index] = NO_VERDICT if np.isnan(score) else score
        return outcome


class AgainstBaseline:
    """A policy's n-th answer to a prompt meets the baseline's n-th. The baseline ties with itself."""

    def __init__(self, answers: Sequence[Sample], baseline: str) -> None:
        draws: dict[str, dict[str, list[int]]] = {}
        for index, sample in enumerate(answers):
            prompt_id = sample.prompt_id or digest(require_prompt(sample))
            draws.setdefault(sample.policy, {}).setdefault(prompt_id, []).append(index)
        if baseline not in draws:
            raise InputError(
                "--baseline", f"no policy is called {baseline}", f"Name one of: {', '.join(draws)}"
            )
        self._count, self._own, self.scale = len(answers), draws.pop(baseline), f"wins over {baseline}"
        self.pairs = [
            (index, theirs[draw % len(theirs)])
            for by_prompt in draws.values()
            for prompt, mine in by_prompt.items()
            if (theirs := self._own.get(prompt))
            for draw, index in enumerate(mine)
        ]

    def outcome(self, verdicts: Floats) -> Outcome:
        scores: list[float | Missing] = [Missing("no_rival", "the baseline has no answer")] * self._count
        for index in (index for draws in self._own.values() for index in draws):
            scores[index] = 0.5
        for (index, _), verdict in zip(self.pairs, verdicts.tolist(), strict=True):
            scores[index] = NO_VERDICT if np.isnan(verdict) else (1 + verdict) / 2
        return Outcome(scores, [False] * len(self.pairs))
