"""Which examples each optimiser step takes, and how they are laid out as rows for the model."""

import random
from collections.abc import Iterable
from itertools import chain, count, islice
from statistics import fmean
from typing import NamedTuple

from druthers.models.chat import Tokens
from druthers.models.packing import fill_rows, row_length
from druthers.training.examples import Examples
from druthers.training.settings import Settings

Step = list[Examples]

MIN_SAVED_FRACTION = 0.2  # of a group's tokens; below it, a longer row costs more than sharing saves


class Pass(NamedTuple):
    """Examples whose loss is formed together. They take several rows only when over the token budget."""

    examples: Examples
    rows: list[list[Tokens]]


def plan_steps(groups: list[Examples], settings: Settings) -> list[Step]:
    """`max_steps`, when given, takes as many or as few epochs as it needs."""
    shuffler, size = random.Random(settings.seed), settings.batch_size * settings.accumulation

    def epoch(number: int) -> list[Step]:
        order, steps = shuffler.sample(groups, len(groups)), list[Step]([[]])
        if settings.curriculum and number == 0:
            order.sort(key=lambda group: -fmean(example.score or 0 for example in group))
        for group in order:
            if sum(map(len, steps[-1])) >= size:
                steps.append([])
            steps[-1].append(group)
        return steps

    epochs = range(settings.epochs) if settings.max_steps is None else count()
    return list(islice(chain.from_iterable(map(epoch, epochs)), settings.max_steps))


def distinct_sequences(examples: Examples) -> list[Tokens]:
    return list(
        dict.fromkeys(sequence for example in examples for side in example.sides for sequence in side)
    )


def lay_out(groups: Iterable[Examples], budget: int, full_row: int) -> list[Pass]:
    """Groups share a row up to `full_row` tokens, and up to `budget` where they share a long prefix."""
    units: list[Examples] = []
    for group in groups:
        # Unpaired examples need not meet, so a group over the budget is divided instead of running twice.
        is_divided = len(group[0].sides) == 1 and _count_tokens(group) > budget
        units += [[example] for example in group] if is_divided else [group]
    joined: list[Examples] = []
    row_tokens = 0
    for unit in sorted(units, key=lambda unit: unit[0].sides[0]):
        unit_tokens = _count_tokens(unit)
        joined_tokens = _count_tokens(joined[-1] + unit) if joined else budget + 1
        saves_prefix = row_tokens + unit_tokens - joined_tokens >= MIN_SAVED_FRACTION * unit_tokens
        if joined_tokens <= budget and (joined_tokens <= full_row or saves_prefix):
            joined[-1] += unit
            row_tokens = joined_tokens
        else:
            joined.append(list(unit))
            row_tokens = unit_tokens
    return [Pass(examples, fill_rows(distinct_sequences(examples), lambda _: budget)) for examples in joined]


def _count_tokens(examples: Examples) -> int:
    return row_length(distinct_sequences(examples))
