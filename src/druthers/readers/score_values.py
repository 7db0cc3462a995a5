"""What a logged value means as a score, and which scores the user wants mixed."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from math import nan
from typing import Any

import numpy as np
from numpy.typing import NDArray

from druthers.errors import InputError
from druthers.readers.values import GROUPED, number, plain_name
from druthers.records import Scale

Named = str | Iterable[str] | Mapping[str, Any] | None

_GOOD = "true yes y pass passed correct success good positive ✅".split()
_BAD = "false no n fail failed incorrect bad negative ❌".split()
VERDICTS = dict.fromkeys(_GOOD, 1.0) | dict.fromkeys(_BAD, 0.0)
_UP, _DOWN = "like liked upvote up 👍".split(), "dislike disliked downvote down 👎".split()
THUMB_WORDS = dict.fromkeys(_UP, 1.0) | dict.fromkeys(_DOWN, 0.0)
THUMB = "(thumb)"  # the name of the score that a table's `thumb` field gives
LOWER_IS_OFTEN_BETTER = re.compile(
    r"toxic|hallucinat|harm(?!less)|bias|unsafe|malicious|violat|error|latenc|cost|loss|distance|perplex|penalt"
    r"|risk|(?<![a-z])(rank|wer|cer|pii)(?![a-z])|downvote|thumbs?.?down|dislike"
)
NAME_THE_SCALE = "Say which scale the log uses, such as --scale 0-10, --scale 1-5 or --scale 0-100"
_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)"
_DECORATION = re.compile("^thumbs?_?|[\ufe0f\U0001f3fb-\U0001f3ff]")  # and an emoji's skin tone
_SHARE = re.compile(rf"({_NUMBER}) *(?:%|(?:/|out of) *(\d+))")


class Spelling(IntEnum):
    NUMBER = 0
    SHARE = 1  # "85%" and "8/10" state their own scale
    VERDICT = 2
    GROUPED = 3  # "1,250" is read as 1.25, which is only safe on a scale that 1250 does not fit
    THUMB = 4


def read_score(value: Any) -> tuple[float, Spelling]:
    """NaN when it is no score."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("score", value.get("value"))
    if isinstance(value, bool):
        return float(value), Spelling.VERDICT
    if (plain := number(value)) is not None:
        return plain, Spelling.NUMBER
    if not isinstance(value, str):
        return nan, Spelling.NUMBER
    text = unicodedata.normalize("NFKC", value).strip().lstrip("'").replace("−", "-")
    word = _DECORATION.sub("", plain_name(text))
    if word in VERDICTS:
        return VERDICTS[word], Spelling.VERDICT
    if word in THUMB_WORDS:
        return THUMB_WORDS[word], Spelling.THUMB
    grouped, text = GROUPED.fullmatch(text), text.replace(",", ".")
    if share := _SHARE.fullmatch(text):
        return float(share[1]) / (float(share[2] or 100) or nan), Spelling.SHARE
    return nan if (plain := number(text)) is None else plain, Spelling.GROUPED if grouped else Spelling.NUMBER


def read_numbers(values: Sequence[Any], verdicts: bool = False) -> NDArray[np.float64]:
    """NaN for null and for whatever is no number.

    Words such as `pass` count only with `verdicts`, since from a program `failed` may mean no value.
    """
    try:
        column = np.fromiter(values, float, len(values))
    except TypeError, ValueError, OverflowError:
        column = np.array([_read_number(value, verdicts) for value in values])
    return np.where(np.isfinite(column), column, np.nan)


def _read_number(value: Any, verdicts: bool) -> float:
    score, spelling = read_score(value)
    is_boolean = str(value).strip().lower() in ("true", "false")
    is_word = spelling in (Spelling.VERDICT, Spelling.THUMB) and not is_boolean
    return nan if is_word and not verdicts else score


def parse_weights(given: Named) -> dict[str, float]:
    """`--score correctness=2,toxicity=-1`. A negative weight says that lower is better."""
    weights = {}
    for name, value in _settings(given):
        if not value and name.startswith("-"):
            name, value = name[1:], "-1"
        if not value:
            require_direction("--score", name)
        if not name or not (weight := number(value or 1)):
            remedy = "Give NAME, or NAME=WEIGHT with a weight other than 0"
            raise InputError("--score", f"{name}={value} is not allowed", remedy)
        weights[name] = weight
    return weights


def lower_may_be_better(name: str) -> bool:
    return bool(LOWER_IS_OFTEN_BETTER.search(name.lower())) and not re.search(
        "up.*down|like.*dislike", name.lower()
    )


def require_direction(where: object, name: str) -> None:
    """Logs do not say which way a score runs, and guessing wrong would train towards the worst answers."""
    if lower_may_be_better(name):
        remedy = f"Give --score {name}=-1 if lower is better, or --score {name}=1 if higher is"
        raise InputError(where, f"`{name}` may be a score on which lower is better", remedy)


def parse_scales(given: Named | float) -> dict[str, Scale]:
    """`1-5`, a lone top such as `100`, or `NAME=1-5` for one score or judge. The general one is under ""."""
    scales = {}
    for name, value in _settings(str(given) if isinstance(given, int | float) else given):
        name, value = (name, value) if value else ("", name)
        match = re.fullmatch(rf"(?:({_NUMBER})\s*(?:-|–|:|to)\s*)?({_NUMBER})", value)
        if not match or float(match[1] or 0) >= float(match[2]):
            raise InputError("--scale", f"{value} is not a scale", NAME_THE_SCALE)
        scales[plain_name(name)] = Scale(float(match[1] or 0), float(match[2]))
    return scales


def parse_mapping(given: Named, roles: Iterable[str]) -> dict[str, str]:
    """`--field prompt=question`."""
    mapping, roles = dict(_settings(given)), list(roles)
    for role, path in mapping.items():
        if role not in roles or (not path and role in ("prompt", "response")):
            remedy = f"Give ROLE=NAME, where ROLE is one of {', '.join(roles)}"
            raise InputError("--field", f"{role}={path} is not allowed", remedy)
    return mapping


def _settings(given: Named) -> list[tuple[str, str]]:
    if isinstance(given, Mapping):
        return [(name, str(value)) for name, value in given.items()]
    items = (
        item for each in ([given] if isinstance(given, str) else given or ()) for item in each.split(",")
    )
    return [(name.strip(), value.strip()) for name, _, value in (item.partition("=") for item in items)]
