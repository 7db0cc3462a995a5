"""What every judge is: one that scores an answer alone, or one that compares two."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NotRequired, TypedDict

from druthers.readers.sample_rows import make_missing_field_error
from druthers.records import Missing, Prompt, Sample, Usage, as_transcript

Pair = tuple[Sample, Sample]


def require_prompt(sample: Sample) -> Prompt:
    """A checker may need no prompt, so the reader does not insist on one."""
    if not sample.prompt:
        hint = "Give every row a `prompt` that is not empty"
        raise make_missing_field_error(sample.fields, sample.location, "prompt", hint)
    return sample.prompt


class Judgement(TypedDict):
    score: float  # from 0 to 1
    feedback: NotRequired[str]
    dimensions: NotRequired[dict[str, float]]


class Judge:
    name: str
    version: object  # changes whenever its results might
    files: Sequence[Path] = ()
    paid = False  # whether its results are worth keeping once the output is whole
    usage: Usage | None = None
    reopen: Callable[[], AbstractContextManager[Judge]]  # for another process

    def seen(self, answer: Sample) -> object:
        """All that the judge reads of an answer. An answer that it cannot take is refused here."""
        return [require_prompt(answer), as_transcript(answer.response)]

    def notes(self) -> list[str]:
        return []


class Scorer(Judge, ABC):
    @abstractmethod
    def scores(self, answers: Mapping[str, Sample]) -> Iterator[tuple[str, Judgement | Missing]]: ...

    def lean(self, first: Judgement, second: Judgement) -> float:
        return first["score"] - second["score"]


class Comparer(Judge, ABC):
    @abstractmethod
    def leans(self, pairs: Mapping[str, Pair]) -> Iterator[tuple[str, float | Missing]]:
        """From 1 for the answer shown first, to −1 for the second."""
