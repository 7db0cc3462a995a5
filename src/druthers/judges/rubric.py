"""What a language model is asked to judge by: a text, whose lines of `name: meaning` are scored apart."""

import re
from pathlib import Path
from typing import NamedTuple

from druthers.errors import InputError
from druthers.files import PathLike
from druthers.readers.values import plain_name

USUAL = """\
adherence: It does what was asked, all of it, and keeps to any stated format or limit.
accuracy: Its facts and reasoning are right, and it invents nothing.
coherence: It is clear, well ordered and consistent.
concision: It has no padding or repetition."""
DIMENSION = re.compile(
    r"^[ \t]*(?:[-*•]|\d+[.)])?[ \t]*\**([^\W\d][\w-]*(?: [^\W\d][\w-]*){0,2})\**:\**[ \t]+\S", re.M
)
NO_DIMENSIONS = ("note", "example", "feedback", "scale", "important")
MOST_BYTES, MOST_DIMENSIONS = 2**16, 30


class Rubric(NamedTuple):
    text: str
    dimensions: list[str]


def read_rubric(file: PathLike | None) -> Rubric:
    text = USUAL if file is None else _read(Path(file))
    names = dict.fromkeys(plain_name(name) for name in DIMENSION.findall(text))
    if len(dimensions := [name for name in names if name not in NO_DIMENSIONS]) > MOST_DIMENSIONS:
        cause = f"it has {len(dimensions)} dimensions, and {MOST_DIMENSIONS} is the most"
        raise InputError(file, cause, "Merge some of its `name: meaning` lines")
    return Rubric(text, dimensions or ["overall"])


def _read(path: Path) -> str:
    remedy = "Give a UTF-8 text file of principles, or of lines such as `accuracy: The facts are right.`"
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(path, f"it is over {MOST_BYTES // 1024} KiB", remedy)
        text = path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise InputError(path, f"it cannot be read ({error})", remedy) from None
    if not text:
        raise InputError(path, "it is empty", remedy)
    return text
