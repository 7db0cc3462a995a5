"""Writing one split's files in a single pass over the spool, a few megabytes at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from druthers.datasets.episodes import iter_turns
from druthers.datasets.folder import DATASETS
from druthers.datasets.pairs import SOURCES
from druthers.datasets.rereading import align_pairs, find_unaligned_pairs, read_attempts
from druthers.datasets.rules import Selection
from druthers.datasets.shapes import Standard
from druthers.datasets.spool import Spool
from druthers.keys import Column, numbered, starts_of
from druthers.processes import processes_for, write_in_order
from druthers.readers.columns import TEXT, Table, forms_of
from druthers.records import Message, Prompt, Row

BATCH_BYTES = 2**21

_encode, _decode_text = msgspec.json.Encoder().encode, msgspec.json.Decoder(Prompt).decode


class Writer:
    """Rows go out prompt by prompt, so that a text is read once for all the rows that hold it.

    The richest forms go first, because `datasets` takes a file's schema from its opening rows.
    """

    def __init__(self, samples: Table, spool: Spool, shape: Standard, task_types: dict[int, str]) -> None:
        prompt = numbered(samples["group"]).number
        np.maximum.at(richest := np.zeros(len(samples), np.int64), prompt, forms_of(samples).astype(np.int64))
        self._samples, self._order, self._spool = samples, prompt - richest[prompt] * len(samples), spool
        self._shape, self._task_types = shape, task_types

    def write(self, folder: Path, chosen: Selection, suffix: str) -> None:
        folder.mkdir(exist_ok=True)
        encode, (count, batch) = msgspec.json.Encoder().encode_lines, self._batches(chosen)

        with ExitStack() as stack:
            files = [stack.enter_context(self._open(folder / (name + suffix))) for name in DATASETS]
            # A Parquet writer remembers what it has written, so processes cannot share one.
            processes = processes_for(count * BATCH_BYTES) if suffix == ".jsonl" else 1
            write_in_order(lambda n: list(map(encode, self._rows(batch(n)))), count, files, processes)

    def _open(self, path: Path) -> AbstractContextManager[Any]:
        if path.suffix == ".jsonl":
            return path.open("wb")
        from druthers.datasets.parquet import ParquetFile

        return closing(ParquetFile(path, self._shape.examples()[path.stem], self._shape.regular))

    def _batches(self, chosen: Selection) -> tuple[int, Callable[[int], Selection]]:
        """How many there are, and the function that gives each."""
        samples = self._samples
        sizes = samples["answer_text"][:, 1] + samples["prompt_text"][:, 1] + 200
        leads = [chosen.sft, chosen.pairs["chosen"], chosen.reward, chosen.rounds, chosen.kto]
        weights = [sizes[rows] for rows in leads]
        weights[1] += samples["answer_text"][:, 1][chosen.pairs["rejected"]]
        # A trajectory weighs in at its first round, so that no cut falls inside it.
        fresh = starts_of(samples["run"][chosen.rounds])
        weights[3][fresh], weights[3][~fresh] = np.add.reduceat(weights[3], np.flatnonzero(fresh)), 0
        merged = np.argsort(np.concatenate([self._order[rows] for rows in leads]), kind="stable")
        batch_of = np.empty(len(merged), np.int64)
        batch_of[merged] = np.cumsum(starts_of(np.cumsum(np.concatenate(weights)[merged]) // BATCH_BYTES)) - 1
        count, firsts = int(batch_of.max(initial=-1)) + 1, np.cumsum([0, *map(len, leads)])
        orders = [merged[(merged >= start) & (merged < stop)] - start for start, stop in pairwise(firsts)]
        cuts = [
            np.searchsorted(batch_of[order + start], np.arange(count + 1)).tolist()
            for order, start in zip(orders, firsts, strict=False)
        ]

        def batch(n: int) -> Selection:
            sft, pairs, reward, rounds, kto = (
                order[cut[n] : cut[n + 1]] for order, cut in zip(orders, cuts, strict=True)
            )
            return Selection(
                chosen.sft[sft],
                chosen.pairs[pairs],
                chosen.reward[reward],
                chosen.rewards[reward],
                chosen.rounds[rounds],
                chosen.kto[kto],
                chosen.labels[kto],
            )

        return count, batch

    def _rows(self, batch: Selection) -> list[Iterable[Row]]:
        """In the order of `DATASETS`."""
        samples, shape, pairs = self._samples, self._shape, batch.pairs
        rows = _distinct(batch.sft, pairs["chosen"], pairs["rejected"], batch.kto, batch.reward, batch.rounds)
        replies: list[Any] = self._spool.read(samples["answer_text"][rows])
        for index in np.flatnonzero(samples["answer_form"][rows] > TEXT):
            replies[index] = _decode_text(replies[index])
        texts, answers = _by_row(rows, replies), _by_row(rows, list(map(shape.answer, replies)))
        offsets, sizes = samples["prompt_text"][rows].T.tolist()
        spans = dict(zip(offsets, sizes, strict=True))
        shaped = dict(
            zip(spans, map(shape.prompt, self._spool.read(np.array([*spans.items()]))), strict=True)
        )
        prompts = _by_row(rows, list(map(shaped.__getitem__, offsets)))

        def format_rows(name: str, selected: Column, *values: list[Any]) -> Iterable[Row]:
            if name in shape.per_turn and (samples["answer_form"][selected] > TEXT).any():
                return self._format_turns(getattr(shape, name), selected, *values)
            return map(getattr(shape, name), prompts(selected), answers(selected), *values, strict=True)

        sides: Iterable[Iterable[Any]]
        if find_unaligned_pairs(samples, pairs, shape).any():
            sides = zip(*self._align_pairs(pairs), strict=True)
        else:
            sides = prompts(pairs["chosen"]), answers(pairs["chosen"]), answers(pairs["rejected"])
        task_types = map(self._task_types.__getitem__, samples["task_type"][pairs["chosen"]].tolist())
        sources = map(SOURCES.__getitem__, pairs["source"].tolist())
        return [
            format_rows("sft", batch.sft),
            map(shape.dpo, *sides, pairs["gap"].tolist(), sources, task_types, strict=True),
            format_rows("kto", batch.kto, batch.labels.tolist()),
            format_rows("reward", batch.reward, batch.rewards.tolist()),
            self._trajectories(batch.rounds, prompts, texts),
        ]

    def _format_turns(
        self, format_row: Callable[..., Row], rows: Column, *values: list[Any]
    ) -> Iterator[Row]:
        for attempt, *row_values in zip(
            read_attempts(self._samples, rows, self._spool), *values, strict=True
        ):
            for prompt, turn in iter_turns(*attempt):
                yield format_row(self._format_prompt(prompt), self._shape.answer(turn), *row_values)

    def _align_pairs(self, pairs: Table) -> Iterator[tuple[Any, Any, Any]]:
        for aligned in align_pairs(self._samples, pairs, self._spool, self._shape):
            assert aligned is not None  # the selection has no other pairs
            prompt, chosen, rejected = aligned
            yield self._format_prompt(prompt), self._shape.answer(chosen), self._shape.answer(rejected)

    def _format_prompt(self, messages: tuple[Message, ...]) -> Any:
        return self._shape.prompt(Raw(_encode(messages)))

    def _trajectories(self, rounds: Column, prompts: ByRow, texts: ByRow) -> Iterator[Row]:
        """The feedback on one round is what prompted the next."""
        samples = self._samples
        last = np.roll(starts_of(samples["run"][rounds]), -1)
        feedback, drafts = self._spool.read(samples["feedback_text"][rounds[~last]]), list(texts(rounds))
        ends, scores = (np.flatnonzero(last) + 1).tolist(), samples["score"][rounds[last]].tolist()
        runs = zip(pairwise([0, *ends]), prompts(rounds[last]), scores, strict=True)
        for index, ((start, end), prompt, score) in enumerate(runs):
            run_feedback = feedback[start - index : end - index - 1]
            yield self._shape.trajectory(prompt, drafts[start:end], run_feedback, score)


ByRow = Callable[[Column], Iterator[Any]]


def _distinct(*columns: Column) -> Column:
    rows = np.sort(np.concatenate(columns))
    return np.compress(starts_of(rows), rows)


def _by_row(rows: Column, values: list[Any]) -> ByRow:
    value_of = dict(zip(rows.tolist(), values, strict=True)).__getitem__
    return lambda wanted: map(value_of, wanted.tolist())
