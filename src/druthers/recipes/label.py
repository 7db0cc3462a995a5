"""`druthers label`: blind labels on random prompts, from a local page or a sheet, and what they decide."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from druthers.errors import InputError, require
from druthers.evaluation.analysis import baseline_index, policy_index
from druthers.evaluation.answers import Ints
from druthers.evaluation.label_file import (
    SHEET_SUFFIXES,
    Item,
    LabelFile,
    Labels,
    make_item,
    read_sheet,
    share_prompt,
    write_sheet,
)
from druthers.evaluation.migrations import get_v1_prompt_id
from druthers.evaluation.picking import pick
from druthers.evaluation.reading import read_answers
from druthers.evaluation.results import Evaluation
from druthers.evaluation.table import answer_rows, labels_beside, read_table
from druthers.files import PathLike
from druthers.progress import notice
from druthers.readers.options import ReadOptions, parse_evaluation_options
from druthers.readers.preferences import is_duel
from druthers.readers.samples import complete_samples, get_rows, iter_batches
from druthers.readers.schema import infer_schema
from druthers.readers.score_values import Named
from druthers.readers.source import Rows, Source
from druthers.recipes.disputes import Disputes
from druthers.recipes.evaluate import evaluate
from druthers.records import Result, Sample
from druthers.report.evaluation_summary import comparison_sentence


class LabelResult(Result):
    out: str  # the file of labels
    labelled: int  # answers, in this run
    exported: int  # answers, to a sheet
    evaluation: Evaluation | None  # none for pairs, and while a sheet is out


def label(
    path: Source,
    *,
    n: int = 20,
    baseline: str | None = None,
    policy: str | Iterable[str] | None = None,
    out: PathLike | None = None,
    export: PathLike | None = None,
    collect: PathLike | None = None,
    field: Named = None,
    score: Named = None,
    scale: Named | float = None,
    score_scope: str = "turn",
    port: int = 0,
    seed: int = 0,
) -> LabelResult:
    """Label the answers to `n` more random prompts. Run again, it goes on where it stopped."""
    require(n >= 1, "-n", n, "1 or more")
    require(0 <= port < 2**16, "--port", port, "a port, or 0 for any free one")
    require(
        not (export and collect), "--collect", collect, "--export first, and --collect once it is filled in"
    )
    given = [path] if isinstance(path, str | os.PathLike) else list(path)
    named = answer_rows(given).named
    if out is None and not named:
        raise InputError("--out", "rows in memory have no file to keep labels beside", "Name one")
    kept = labels_beside(named[0]) if out is None else Path(out)
    require(kept.suffix == ".jsonl", "--out", kept, "a name that ends in .jsonl")
    judged: _Judged | None = None
    file: Labels
    if any(is_duel(row) for _, row in islice(answer_rows(given), 1)):
        unused = {
            "--baseline": baseline,
            "--policy": policy,
            "--field": field,
            "--score": score,
            "--scale": scale,
        }
        for option, value in unused.items():
            require(not value, option, value, "it only with samples, not with pairs")
        file = pool = Disputes(Rows(given), kept)
    else:
        judged = _Judged(
            given, kept, parse_evaluation_options(field, score_scope, score, scale), baseline, policy
        )
        file = judged.label_file
    waiting = judged or pool

    def conclusion() -> Evaluation | None:
        if judged is None or not (judged.answers.has_judge or judged.answers.labelled.any() or file.given):
            return None
        source = judged.source()
        return evaluate(
            source, baseline=baseline, field=field, score=score, scale=scale, score_scope=score_scope
        )

    if collect is not None:
        file.save(_collected(Rows(collect), waiting.index_items()))
    elif not (prompts := waiting.batch(n, seed)):
        notice("Every prompt that these policies share is labelled." if judged else "Every pair is labelled.")
    elif export is not None:
        _check_sheet(Path(export), named)
        write_sheet(Path(export), items := [item for each in prompts for item in each])
        return LabelResult(str(file.path), 0, len(items), None)
    else:
        from druthers.report.labelling import LabellingServer

        server = LabellingServer(prompts, file, lambda: _last_lines(conclusion(), file.path), port)
        notice(f"Label {len(prompts)} prompts at {server.url}\nEach label is saved at once. Ctrl-C stops.")
        server.run()
    return LabelResult(str(file.path), len(file.given), 0, conclusion())


class _Judged:
    """The samples and their labels so far. Only the texts that are asked for are held."""

    def __init__(
        self,
        given: list[Any],
        kept: Path,
        options: ReadOptions,
        baseline: str | None,
        policy: str | Iterable[str] | None,
    ) -> None:
        self._given, self._kept, self._options = given, kept, options
        self._files = len(answer_rows(given).named)
        rows = answer_rows(self.source())
        table = read_table(rows, Rows(()), options)
        self.answers, self._positions, *_ = read_answers(table, requires_outcome=False)
        self._prompt_keys = table["prompt"][self._positions]
        with_answers = {table.files[file] for file in np.unique(table["file"][self._positions])}
        self.label_file = LabelFile(kept, (f for f in rows.files if str(f) in with_answers), options.mapping)
        asked = [policy] if isinstance(policy, str) else policy or self.answers.policies
        chosen = [
            baseline_index(self.answers, baseline),
            *(policy_index(self.answers, n, "--policy") for n in asked),
        ]
        self._policies = [index for index in dict.fromkeys(chosen) if index is not None]

    def source(self) -> Source:
        files = self._files
        return [*self._given[:files], *[self._kept] * self._kept.exists(), *self._given[files:]]

    def batch(self, count: int, seed: int) -> list[list[Item]]:
        """All of a prompt's answers carry the first policy's wording of it, or that would tell them apart."""
        picked = pick(self.answers, self._prompt_keys, self._policies, count, seed)
        items, first = self._items(picked.ravel()), picked[self.answers.policy[picked] == self._policies[0]]
        if "group" in self._options.mapping:  # attempts at one task open differently, whatever their policy
            return [share_prompt([items[answer] for answer in answers]) for answers in picked.tolist()]
        return [
            [items[answer]._replace(prompt=items[wording].prompt) for answer in answers]
            for answers, wording in zip(picked.tolist(), first.tolist(), strict=True)
        ]

    def index_items(self) -> dict[str, Item]:
        """Every item under each id that a sheet may have for it."""
        items = {}
        for answer, sample in self._iter_samples(np.flatnonzero(self.answers.scored)):
            item = make_item(sample, self._get_policy(answer))
            items[item.id] = item
            if sample.replaced_keys is None:
                items.setdefault(item._replace(prompt_id=get_v1_prompt_id(sample)).id, item)
        return items

    def _items(self, answers: Ints) -> dict[int, Item]:
        return {
            index: make_item(sample, self._get_policy(index)) for index, sample in self._iter_samples(answers)
        }

    def _get_policy(self, answer: int) -> str:
        policy: str = self.answers.policies[self.answers.policy[answer]]
        return policy

    def _iter_samples(self, answers: Ints) -> Iterator[tuple[int, Sample]]:
        """Read the samples of `answers` again."""
        answers_by_position = dict(zip(self._positions[answers].tolist(), answers.tolist(), strict=True))
        start = 0
        for batch in iter_batches(answer_rows(self.source()), self._options):
            positions = range(start, start + len(batch.samples))
            start = positions.stop
            if not answers_by_position.keys().isdisjoint(positions):
                samples = complete_samples(batch, infer_schema(get_rows(batch), self._options), self._options)
                for position, sample in zip(positions, samples, strict=True):
                    if position in answers_by_position:
                        yield answers_by_position[position], sample


def _collected(sheet: Rows, by_id: dict[str, Item]) -> dict[Item, float]:
    labels = read_sheet(sheet)
    for answer_id, (place, _) in labels.items():
        if answer_id not in by_id:
            remedy = (
                "Give the samples that the sheet was exported from, and leave its `answer_id`s as they are"
            )
            raise InputError(place, f"no answer has the id {answer_id!r:.40}", remedy)
    given = {by_id[answer_id]: value for answer_id, (_, value) in labels.items() if value is not None}
    if not given:
        raise InputError(sheet.name, "no row has a label", "Fill in `oracle_label`, from 0 to 1")
    if blank := len(labels) - len(given):
        notice(f"{blank:,} rows have no label. The next batch asks again: skipping hard ones adds bias.")
    return given


def _check_sheet(sheet: Path, inputs: list[Path]) -> None:
    require(sheet.suffix.lower() in SHEET_SUFFIXES, "--export", sheet, "a name that ends in .csv or .jsonl")
    if sheet.exists():
        raise InputError(sheet, "it exists, and may hold labels", "--collect them, or name a new file")
    if sheet.suffix == ".jsonl" and any(sheet.resolve().is_relative_to(path.resolve()) for path in inputs):
        raise InputError(sheet, "there it would be read as a policy's answers", "Put it in another folder")


def _last_lines(evaluation: Evaluation | None, labels: Path) -> list[str]:
    if evaluation is None:
        return [f"Give {labels} to `druthers train`, or to `druthers judge` as --fit."]
    return [f"{c.verdict.capitalize()}. {comparison_sentence(c)} {c.reason}" for c in evaluation.comparisons]
