"""Rows of two answers to one prompt, with any label and any judges' recorded verdicts."""

import re
from math import nan
from typing import NamedTuple

from druthers.errors import InputError, RowError
from druthers.readers.options import FIELD_NAMES
from druthers.readers.preferences import is_duel, is_pair, read_pair, read_side
from druthers.readers.sample_rows import to_prompt_fields
from druthers.readers.samples import read_sample
from druthers.readers.source import Rows
from druthers.readers.values import SHAPE_ERRORS, list_fields, plain_name, structured, to_row_error
from druthers.records import Location, Row, Sample, as_transcript, digest, to_field

# LLMBar's `MODEL/Rating...` judges scored each answer alone, yet it records them as two orders.
_RATED_ALONE = re.compile(r"/Rating(_|$)")
PROMPT_KEYS = {name for field in ("messages", "history", "tools") for name in FIELD_NAMES[field]}
SHAPE = "Give rows of prompt, a, b and label, or of prompt, chosen and rejected"


class Duel(NamedTuple):
    place: Location
    row: Row  # under plain names
    samples: tuple[Sample, Sample]
    prompt: str  # as a transcript
    a: str
    b: str
    label: int | None  # 1 for `a`, −1 for `b`, 0 for a tie
    verdicts: dict[str, list[float]]  # likewise, or NaN: in each order, or once from a judge that has none

    @property
    def id(self) -> str:
        return digest([self.prompt, *sorted((self.a, self.b))])


def read_duels(rows: Rows) -> list[Duel]:
    duels = []
    for place, row in rows:
        try:
            duels.append(_read(place, {plain_name(name): value for name, value in row.items()}))
        except InputError:
            raise
        except SHAPE_ERRORS as error:
            raise to_row_error(error).at(place) from None
    if not duels:
        raise InputError(rows.name, "there are no rows", SHAPE)
    return duels


def labelled(duels: list[Duel], source: str, fewest: int) -> list[Duel]:
    """Those on which the label takes a side."""
    if len(decided := [duel for duel in duels if duel.label]) < fewest:
        cause = f"{len(decided)} pairs have a `label` of a or b, and {fewest} are needed"
        raise InputError(source, cause, "Label more, as with `druthers label` on a file of pairs")
    return decided


def _read(place: Location, row: Row) -> Duel:
    if not is_duel(row):
        if not is_pair(row):
            raise RowError(f"no `a` and `b` (the row has: {list_fields(row)})", SHAPE)
        chosen, rejected, _ = read_pair(row)
        if chosen.prompt != rejected.prompt:
            raise RowError("the sides have different prompts", "Give two responses to one prompt")
        row = {name: value for name, value in row.items() if name not in PROMPT_KEYS}
        row |= to_prompt_fields(chosen.prompt)
        row |= {"a": to_field(chosen.response), "b": to_field(rejected.response), "label": "a"}
    first, second = (read_sample(row | {"response": row[side]}, place) for side in "ab")
    recorded = structured(row.get("verdicts")) or {}
    if not isinstance(recorded, dict):
        raise RowError("`verdicts` names no judge", 'Give an object such as {"judge": ["a", "b"]}')
    return Duel(
        place,
        row,
        (first, second),
        as_transcript(first.prompt),
        as_transcript(first.response),
        as_transcript(second.response),
        read_side(row.get("label"), "label"),
        {judge: _verdicts(judge, given) for judge, given in recorded.items() if given is not None},
    )


def _verdicts(judge: str, given: object) -> list[float]:
    sides = [read_side(each, f"verdicts.{judge}") for each in (given if isinstance(given, list) else [given])]
    if len(sides) not in (1, 2):
        raise RowError(
            f"{judge} has {len(sides)} verdicts", "Give one for each order, with `a` first and then `b`"
        )
    if len(sides) == 2 and _RATED_ALONE.search(judge):
        sides = [{(1, 1): 1, (-1, -1): -1, (-1, 1): 0}.get((sides[0] or 0, sides[1] or 0))]
    return [nan if side is None else side for side in sides]
