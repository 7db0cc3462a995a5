"""The options of `build`, checked before any log is read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from druthers.datasets.shapes import SHAPES
from druthers.errors import require

PAIRINGS, GROUPINGS = ("all", "best-worst", "length-balanced"), ("exact", "meaning")
MAX_PAIRS, VALIDATION = 16, 0.1
EMBEDDER, SIMILARITY = "sentence-transformers/all-MiniLM-L6-v2", 0.9


@dataclass(frozen=True)
class Settings:
    """None is an option that was not given."""

    min_score: float
    min_delta: float
    pairing: str
    max_pairs: int | None
    best_of_n: bool
    group_by: str
    similarity: float | None
    embedder: str | None
    validation: float | None
    format: str | None
    parquet: bool
    clean: bool
    seed: int

    def __post_init__(self) -> None:
        require(0 <= self.min_score <= 10, "--min-score", self.min_score, "a score from 0 to 10")
        require(0 < self.min_delta <= 10, "--min-delta", self.min_delta, "a gap above 0 and up to 10")
        require(self.max_pairs is None or self.max_pairs >= 1, "--max-pairs", self.max_pairs, "1 or more")
        require(0 <= self.held_out < 1, "--validation", self.validation, "a share of at least 0 and under 1")
        cosine = self.similarity
        require(cosine is None or 0 < cosine <= 1, "--similarity", cosine, "a cosine above 0 and up to 1")
        for option, value, allowed in (
            ("--pairing", self.pairing, PAIRINGS),
            ("--group-by", self.group_by, GROUPINGS),
            ("--format", self.format or "standard", SHAPES),
        ):
            require(value in allowed, option, value, " or ".join(allowed))
        for option, given, clashes, other in (
            ("--max-pairs", self.max_pairs, self.pairing == "best-worst", "--pairing best-worst"),
            ("--validation", self.validation, not self.clean, "--no-clean"),
        ):
            require(given is None or not clashes, option, f"using it with {other}", "one or the other")
        for option, chosen in (("--similarity", self.similarity), ("--embedder", self.embedder)):
            require(
                chosen is None or self.group_by == "meaning",
                option,
                "using it alone",
                "--group-by meaning too",
            )

    @property
    def cap(self) -> int | None:
        """The most pairs per prompt."""
        return 1 if self.pairing == "best-worst" else self.max_pairs or (MAX_PAIRS if self.clean else None)

    @property
    def held_out(self) -> float:
        return VALIDATION if self.validation is None else self.validation

    @property
    def suffix(self) -> str:
        return ".parquet" if self.parquet else ".jsonl"


def settings_from(given: Mapping[str, Any]) -> Settings:
    """From all the options of `build`."""
    derived = {"clean": not given["no_clean"], "embedder": given["embedder"] and os.fspath(given["embedder"])}
    return Settings(**{field.name: {**given, **derived}[field.name] for field in fields(Settings)})
