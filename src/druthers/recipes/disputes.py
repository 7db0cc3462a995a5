"""Labelling pairs for training and for a panel's weights: those that the judges disagree on come first."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from druthers.evaluation.label_file import Item
from druthers.files import OutputFile, write_jsonl
from druthers.judges.panel import disagreement
from druthers.judges.recorded import WORDS, recorded_judges, recorded_votes
from druthers.readers.pairwise import Duel, read_duels
from druthers.readers.source import Rows
from druthers.records import Row, digest


class Disputes:
    """Each answer of a pair is graded, and the higher grade is the label. `evaluate` never reads these."""

    def __init__(self, rows: Rows, path: Path) -> None:
        self.path, self._output = path, OutputFile(path, rows.files)
        self._duels = {duel.id: duel for duel in read_duels(rows) if duel.label is None and duel.a != duel.b}
        self.given: dict[str, float] = {}

    def batch(self, count: int, seed: int) -> list[list[Item]]:
        done = {duel.id for duel in self._saved() if duel.label is not None}
        duels = sorted(
            (d for d in self._duels.values() if d.id not in done), key=lambda d: digest([seed, d.id])
        )
        if judges := recorded_judges(duels):
            duels = [
                duels[n] for n in np.argsort(-disagreement(recorded_votes(duels, judges)), kind="stable")
            ]
        return [sorted(_items(duel), key=lambda item: item.id) for duel in duels[:count]]

    def index_items(self) -> dict[str, Item]:
        return {item.id: item for duel in self._duels.values() for item in _items(duel)}

    def save(self, labels: Mapping[Item, float]) -> None:
        rows: dict[str, Row] = {duel.id: duel.row for duel in self._saved()}
        for item, grade in labels.items():
            row = rows.get(item.prompt_id) or self._duels[item.prompt_id].row
            grades = (row.get("grades") or {}) | {item.policy: grade}
            label = WORDS[int(np.sign(grades["a"] - grades["b"]))] if len(grades) == 2 else None
            picked = "by disagreement" if row.get("verdicts") else None
            rows[item.prompt_id] = row | {
                "preferred": None,
                "grades": grades,
                "label": label,
                "picked": picked,
            }
        with self._output.staged() as scratch:
            write_jsonl(scratch, rows.values())
        self.given |= {item.id: grade for item, grade in labels.items()}

    def _saved(self) -> list[Duel]:
        return read_duels(Rows(self.path)) if self.path.exists() else []


def _items(duel: Duel) -> list[Item]:
    return [Item(side, duel.id, text, text, duel.prompt) for side, text in (("a", duel.a), ("b", duel.b))]
