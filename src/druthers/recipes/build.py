"""`druthers build`: logs in, five datasets and their analysis out."""

import os
from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

import numpy as np

from druthers import cluster
from druthers.datasets import notes as notes_on
from druthers.datasets.analysis import PairAnalysis, PairColumns, analyse
from druthers.datasets.folder import FILES, SPLIT_FOLDERS, log_files, require_replaceable
from druthers.datasets.gather import gather
from druthers.datasets.meaning import group_by_meaning
from druthers.datasets.pairs import SOURCES, length_balanced
from druthers.datasets.rereading import align_pairs, find_unaligned_pairs, settle_repeats, side_lengths
from druthers.datasets.results import BuildResult
from druthers.datasets.rules import Selection, assign_groups, bare, cleaned, usable
from druthers.datasets.settings import EMBEDDER, SIMILARITY, Settings, settings_from
from druthers.datasets.shapes import SHAPES, Standard
from druthers.datasets.split import held_out
from druthers.datasets.spool import Spool, temporary_spool
from druthers.datasets.write import Writer
from druthers.errors import InputError, require_extra
from druthers.files import Output, PathLike, claimed, write_jsonl
from druthers.keys import Column, numbered
from druthers.readers.columns import DIALOGUE, TEXT, TOOL_USE, Located, Table, forms_of, joined
from druthers.readers.joins import join_spans
from druthers.readers.options import parse_read_options
from druthers.readers.schema import require_mapped_fields
from druthers.readers.score_values import Named
from druthers.readers.scores import score_samples
from druthers.readers.source import Rows, Source
from druthers.readers.table import Log
from druthers.report.card import write_card
from druthers.report.pages import build_page
from druthers.urls import with_urls

MEASURED_PAIRS = 4_000  # measuring all of a large log's would add a tenth to its build
AXOLOTL_NOTE = "Pairs left out because Axolotl's DPO reader would lose their tool calls"
TOOLS_NOTE = "Pairs left out because their sides were offered different tools"
PER_TURN_NOTE = "Pairs left out because this format compares one assistant turn, and they differ before one"
BALANCE_NOTE = "Pairs left out so that the longer answer wins as often as it loses"


Splits = dict[str, Selection]


@with_urls
def build(
    logs: Source,
    *,
    out: PathLike,
    field: Named = None,
    score: Named = None,
    scale: Named | float = None,
    score_scope: str = "turn",
    min_score: float = 8.0,
    min_delta: float = 0.5,
    pairing: str = "all",
    max_pairs: int | None = None,
    best_of_n: bool = False,
    group_by: str = "exact",
    similarity: float | None = None,
    embedder: PathLike | None = None,
    validation: float | None = None,
    format: str | None = None,
    parquet: bool = False,
    no_clean: bool = False,
    seed: int = 0,
    ray: str | None = None,
) -> BuildResult:
    """Write the SFT, DPO, KTO, reward and trajectory datasets. Thresholds are on a 0–10 scale."""
    settings, options = settings_from(locals()), parse_read_options(field, score_scope, score, scale)
    source = Rows(logs, log_files)
    output = Output(out, FILES, source.files)
    require_replaceable(Path(out))
    if group_by == "meaning":
        require_extra("train")

    with claimed(out), temporary_spool() as spool:
        with cluster.joined(ray) as workers:
            log = gather(source, options, spool, settings.clean, workers)
        is_answer, _ = join_spans(log, options.score_names)
        thumb_count = score_samples(log, options)
        if len(log.located.samples):
            require_mapped_fields(options, log.found_fields, log.fields)
        rows = usable(log.located, is_answer, settings.clean, log.drops)
        if not len(rows):
            raise notes_on.nothing_usable(log)
        splits, shape, notes = _select(log, rows, spool, settings)
        context_turns = int(log.located.samples["context_turn_count"][rows].sum())
        notes = notes_on.on_reading(context_turns, thumb_count, options) + notes
        runs = len(numbered(log.located.samples["run"][is_answer]).first)
        counts = _count_rows(log, splits, shape, settings)
        has_groups = "group" in options.mapping
        result = BuildResult(
            os.fspath(out),
            runs,
            len(numbered(log.located.samples["group"][rows]).first),
            shape.name,
            counts,
            _analysis(log, splits, spool),
            dict(Counter(drop.reason for drop in log.drops).most_common()),
            notes_on.on_counts(counts, settings.held_out, shape.name, has_groups) + notes,
            context_turns,
        )
        with output.staged() as scratch:
            _write(scratch, result, log, shape, splits, spool, settings)
    return result


def _select(log: Log, rows: Column, spool: Spool, settings: Settings) -> tuple[Splits, Standard, list[str]]:
    samples, notes = log.located.samples, []
    if settings.group_by == "meaning":
        from druthers.models.embedding import Embedder

        embed = Embedder(settings.embedder or EMBEDDER)
        grouped = group_by_meaning(samples, rows, spool, embed, settings.similarity or SIMILARITY)
        notes.append(f"Prompts grouped with another of the same meaning: {grouped:,}.")
    assign_groups(samples)
    if settings.clean:
        settle_repeats(samples, rows, spool)
        chosen = cleaned(log.located, rows, settings, log.drops)
        notes += notes_on.on_cleaning(samples, rows, chosen.pairs, settings)
        held = held_out(samples, rows, chosen.pairs["chosen"], settings.held_out, settings.seed)
        splits = {"train": chosen.within(~held), "validation": chosen.within(held)}
    else:
        splits = {"train": bare(log.located, rows, settings)}
    shape = _choose_shape(log.located, rows, splits, settings.format)
    note = PER_TURN_NOTE if "dpo" in shape.per_turn else TOOLS_NOTE
    _keep_pairs(splits, lambda pairs: _find_writable_pairs(samples, pairs, spool, shape), note, notes)
    if settings.format == "axolotl":
        plain = forms_of(samples) < TOOL_USE
        _keep_pairs(
            splits, lambda pairs: plain[pairs["chosen"]] & plain[pairs["rejected"]], AXOLOTL_NOTE, notes
        )
    if settings.pairing == "length-balanced":
        _keep_pairs(
            splits, lambda pairs: length_balanced(side_lengths(samples, pairs, spool)), BALANCE_NOTE, notes
        )
    return splits, shape, notes


def _count_rows(log: Log, splits: Splits, shape: Standard, settings: Settings) -> dict[str, dict[str, int]]:
    counts = {name: split.count_rows(log.located.samples, shape.per_turn) for name, split in splits.items()}
    if not any(split[name] for split in counts.values() for name in ("sft", "dpo", "trajectory")):
        raise notes_on.nothing_to_train_on(log, settings)
    return counts


def _write(
    folder: Path,
    result: BuildResult,
    log: Log,
    shape: Standard,
    splits: Splits,
    spool: Spool,
    settings: Settings,
) -> None:
    writer = Writer(log.located.samples, spool, shape, log.task_types.labels())
    for name, split in splits.items():
        writer.write(folder / SPLIT_FOLDERS[name], split, settings.suffix)
    write_jsonl(folder / "dropped.jsonl", sorted(log.drops, key=attrgetter("file", "line", "record")))
    write_card(folder, result, shape, settings, bool((log.located.samples["answer_form"] > TEXT).any()))
    (folder / "report.html").write_text(build_page(result), encoding="utf-8")


def _choose_shape(log: Located, rows: Column, splits: Splits, requested_format: str | None) -> Standard:
    samples, forms = log.samples, forms_of(log.samples)
    for pairs in (split.pairs for split in splits.values()):
        # A side that holds a part of its prompt needs messages, and a marker on any assistant turn there.
        chosen, rejected = pairs["chosen"], pairs["rejected"]
        is_unaligned = samples["prompt"][chosen] != samples["prompt"][rejected]
        sides = np.concatenate([chosen[is_unaligned], rejected[is_unaligned]])
        needed_forms = np.where(samples["context_turn_count"][sides] > 0, TOOL_USE, DIALOGUE)
        forms[sides] = np.maximum(forms[sides], needed_forms)
    is_chat = forms[rows] > TEXT
    chat_rows = rows[is_chat]
    if len(chat_rows) and requested_format == "standard":
        cause = "plain strings cannot hold this row's system message, earlier turns, tool calls or group"
        raise InputError(log.place(chat_rows[0]), cause, "Leave out --format standard")
    has_revisions = any(len(split.rounds) for split in splits.values())
    shape_type = SHAPES[requested_format or ("conversational" if len(chat_rows) else "standard")]
    return shape_type(max(int(forms[rows].max()), DIALOGUE if has_revisions else TEXT))


def _find_writable_pairs(samples: Table, pairs: Table, spool: Spool, shape: Standard) -> Column:
    is_unaligned, is_writable = find_unaligned_pairs(samples, pairs, shape), np.ones(len(pairs), bool)
    is_writable[is_unaligned] = list(map(bool, align_pairs(samples, pairs[is_unaligned], spool, shape)))
    return is_writable


def _keep_pairs(splits: Splits, stays: Callable[[Table], Column], why: str, notes: list[str]) -> None:
    before = sum(len(split.pairs) for split in splits.values())
    for name, split in splits.items():
        if not (is_kept := stays(split.pairs)).all():
            splits[name] = split._replace(pairs=split.pairs[is_kept])
    if removed := before - sum(len(split.pairs) for split in splits.values()):
        notes.append(f"{why}: {removed:,}.")


def _analysis(log: Log, splits: Splits, spool: Spool) -> PairAnalysis:
    samples, pairs = log.located.samples, joined([split.pairs for split in splits.values()])
    measured = np.random.default_rng(0).choice(len(pairs), min(len(pairs), MEASURED_PAIRS), replace=False)
    lengths = side_lengths(samples, pairs[measured], spool)
    columns = PairColumns(pairs["gap"], pairs["source"], samples["task_type"][pairs["chosen"]], *lengths)
    analysis = analyse(columns, dict(enumerate(SOURCES)), log.task_types.labels())
    analysis.by_source = {"crossrun": 0, "revision": 0} | analysis.by_source
    return analysis
