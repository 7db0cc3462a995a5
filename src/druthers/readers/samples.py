"""The one reader: any log as samples, for every command that does not need `build`'s table.

A table's rows stand alone, so they stream. Traces, batches and side files refer to each other, and go through
the same table, join and score normalization as in `build`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from math import isnan
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from druthers.errors import FileError, InputError, RowError
from druthers.keys import Names
from druthers.progress import notice
from druthers.readers.columns import BLANK, DROP_REASONS, TEXT, Table, create_table
from druthers.readers.entries import PEEKED_ROWS, detect_side_files, peek_entries, read_entries
from druthers.readers.files.json_lines import Numbered
from druthers.readers.files.shards import Part, read_part
from druthers.readers.formats.registry import FormatDetector
from druthers.readers.joins import SpanIndex, join_spans
from druthers.readers.options import ReadOptions
from druthers.readers.sample_rows import to_row
from druthers.readers.scan import scan
from druthers.readers.schema import Schema, infer_schema, require_mapped_fields
from druthers.readers.score_values import THUMB
from druthers.readers.scores import score_samples
from druthers.readers.source import IN_MEMORY, Rows
from druthers.readers.table import SKIPPED_REASONS, Log, RowErrors, merge_shards, report_skipped_rows
from druthers.readers.values import as_text, list_fields
from druthers.records import Location, Row, Sample, Score, as_json, digest

BATCH_SIZE = 512
_FILE_SUFFIX = re.compile(r"(_(responses|probe|labels))?(\.[a-z]+(\.(gz|zstd?))?)?$", re.IGNORECASE)


class SampleBatch(NamedTuple):
    """Consecutive samples of one file. Their `fields` are still as logged."""

    file: str
    lines: list[int]
    samples: list[Sample]
    errors: RowErrors = []  # of rows that are skipped
    last_line: int = 0


def read_samples(rows: Rows, options: ReadOptions) -> list[Sample]:
    """Every run's last response, with its location, prompt id, policy and row.

    With `options.reads_scores`, a log without `judge_score` gets one from its own scores.
    """
    samples: list[Sample] = []
    found_fields, first_row_keys = set[str](), ""
    for batch in iter_batches(rows, options):
        schema = infer_schema(get_rows(batch), options)
        found_fields |= find_mapped_fields(batch, schema)
        first_row_keys = first_row_keys or list_fields(batch.samples[0].fields)
        samples += complete_samples(batch, schema, options)
    if samples:
        require_mapped_fields(options, found_fields, first_row_keys)
    return samples


def read_sample(row: Row, location: Location, required: tuple[str, ...] = ("prompt",)) -> Sample:
    """One row of a table, under the default field names."""
    options = ReadOptions(required=required, reads_scores=False)
    (batch,) = iter_shard_batches([(location.line, row)], location.file, options)
    for _, error in batch.errors:
        raise error.at(location)
    return complete_samples(batch, infer_schema([row], options), options)[0]


def iter_batches(rows: Rows, options: ReadOptions) -> Iterator[SampleBatch]:
    """No batch is empty, and skipped rows are reported."""
    if needs_join(rows, options):
        yield from read_joined_batches(rows, options)
        return
    files = ((str(path), read_part(Part(path))) for path in rows.files)
    for file, numbered_rows in (*files, (IN_MEMORY, rows.in_memory())):
        errors, has_samples = list[tuple[Location, RowError]](), False
        for batch in iter_shard_batches(numbered_rows, file, options):
            errors += batch.errors
            if batch.samples:
                has_samples = True
                yield batch
        report_file_errors(errors, has_samples)


def needs_join(rows: Rows, options: ReadOptions) -> bool:
    """Whether any file opens with more than self-contained rows. A pipe cannot be read twice, so it might."""
    if options.weights or options.skips_unreadable or not all(path.is_file() for path in rows.files):
        return True
    sources = [*(read_part(Part(path)) for path in rows.files), rows.peek_memory(PEEKED_ROWS)]
    score_names = set[str]()
    for source in sources:
        for entry in peek_entries(source, options._replace(reads_scores=True)):
            if isinstance(entry, Score) or (entry.link and not entry.dimensions):
                return True
            score_names.update(entry.scores)
    return options.reads_scores and bool(score_names) and "judge_score" not in score_names


def iter_shard_batches(
    rows: Iterable[Numbered], file: str, options: ReadOptions, line_offset: int = 0
) -> Iterator[SampleBatch]:
    """For rows that need no join. `line_offset` is the number of the file's lines before them."""
    detector, remaining = FormatDetector(options._replace(reads_scores=False)), iter(rows)
    while chunk := list(islice(remaining, BATCH_SIZE)):
        dict_rows = [row for _, row in chunk if type(row) is dict]
        samples = detector.read_text_rows(dict_rows) if len(dict_rows) == len(chunk) else None
        if samples is not None:
            yield SampleBatch(file, [line + line_offset for line, _ in chunk], samples, [], chunk[-1][0])
            continue
        batch = SampleBatch(file, [], [], [], chunk[-1][0])
        for line, record, entries in read_entries(chunk, detector):
            if entries:
                entry = entries if isinstance(entries, RowError) else entries[-1]
                _add_entry(batch, entry, Location(file, line + line_offset, record), options)
        yield batch


def _add_entry(
    batch: SampleBatch, entry: Sample | Score | RowError, location: Location, options: ReadOptions
) -> None:
    if isinstance(entry, Score):
        raise InputError(location, "this row is a score without a response", "Put it in a side file")
    error = entry if isinstance(entry, RowError) else _find_missing_text(entry, options)
    if error and (isinstance(error, FileError) or error.reason not in SKIPPED_REASONS):
        raise error.at(location)
    if error:
        batch.errors.append((location, error))
    elif isinstance(entry, Sample):
        entry.location = location
        batch.lines.append(location.line)
        batch.samples.append(entry)


def report_file_errors(errors: RowErrors, has_samples: bool) -> None:
    """A file whose rows are all skipped is refused."""
    if errors and not has_samples:
        raise errors[0][1].at(errors[0][0])
    report_skipped_rows(errors, skips_unreadable=False)


def read_joined_batches(rows: Rows, options: ReadOptions) -> list[SampleBatch]:
    entries: list[Sample] = []
    log = _scan_into(entries, rows, options)
    is_sample, spans = join_spans(log, options.score_names)
    score_names = {name for name, _, _ in log.metrics}
    derives_score = options.reads_scores and bool(
        options.weights or (score_names and "judge_score" not in score_names)
    )
    if derives_score:
        score_samples(log, options)
    table, logged_scores = log.located.samples, _list_scores(log)
    indices = np.flatnonzero(is_sample & ~table["corrects"])
    runs = table["run"][indices]
    ends_run = np.diff(runs, append=-1) != 0
    last_rounds = indices[ends_run]
    samples, errors = list[Sample](), list[tuple[Location, RowError]]()
    for index, location in zip(last_rounds.tolist(), log.located.places(last_rounds), strict=True):
        sample = _apply_join(index, entries, table, spans)
        sample.fields = logged_scores.get(index, {}) | sample.fields
        sample.location = location
        if derives_score and (index in logged_scores or not _has_label(sample, options)):
            score = float(table["score"][index])
            is_missing = isnan(score) or sample.drop_reason in ("judge_failure", "no_assertions")
            sample.fields["judge_score"] = None if is_missing else round(score / 10, 10)
        error = _find_missing_text(sample, options)
        if derives_score and sample.link and sample.link.parents and index not in logged_scores:
            error = RowError("this call has no score", "Score its trace, to include it", "no_score")
        if error and not (options.skips_unreadable or error.reason in (*SKIPPED_REASONS, "no_score")):
            raise error.at(location)
        if error:
            errors.append((location, error))
        else:
            samples.append(sample)
    _report_unusable(errors, log, bool(samples))
    batches = []
    for file, file_samples in groupby(samples, key=lambda sample: sample.location.file):
        while chunk := list(islice(file_samples, BATCH_SIZE)):
            batches.append(SampleBatch(file, [sample.location.line for sample in chunk], chunk))
    return batches


def get_rows(batch: SampleBatch) -> list[Row]:
    return [sample.fields for sample in batch.samples]


def find_mapped_fields(batch: SampleBatch, schema: Schema) -> set[str]:
    fields = schema.find_mapped_fields(get_rows(batch))
    return fields | {"group"} if any(sample.group for sample in batch.samples) else fields


def get_prompt_ids(batch: SampleBatch, given_ids: Sequence[object] | None) -> list[str]:
    """The group, else the row's `prompt_id`, else a hash of the prompt. Empty without any of them.

    An id is text, so that 7 matches a spreadsheet's 7.0.
    """
    return [
        sample.group
        or (
            str(given).strip().removesuffix(".0")
            if given is not None
            else sample.prompt and digest(sample.prompt)
        )  # type: ignore[misc]
        for sample, given in zip(batch.samples, given_ids or [None] * len(batch.samples), strict=True)
    ]


def get_file_policy(file: str) -> str:
    """The policy of rows that name none, as in `<policy>_responses.jsonl`."""
    return "base" if file == IN_MEMORY else _FILE_SUFFIX.sub("", Path(file).name)


def normalize_name(name: str) -> str:
    """One encoding of an accent, which file names and spreadsheets each write their own way."""
    return normalize("NFC", name.strip())


def complete_samples(batch: SampleBatch, schema: Schema, options: ReadOptions) -> list[Sample]:
    """Set each sample's location, prompt id and policy, and give its `fields` their default names."""
    rows, file_policy = get_rows(batch), get_file_policy(batch.file)
    prompt_ids = get_prompt_ids(batch, schema.get_column(rows, "prompt_id"))
    policies = schema.get_column(rows, "policy") or [None] * len(rows)
    for sample, line, prompt_id, policy in zip(batch.samples, batch.lines, prompt_ids, policies, strict=True):
        sample.location = Location(batch.file, line, sample.location.record)
        sample.prompt_id, sample.policy = prompt_id, normalize_name(as_text(policy) or file_policy)
        sample.fields = to_row(sample, schema, options)
    return batch.samples


def _find_missing_text(sample: Sample, options: ReadOptions) -> RowError | None:
    """A row that its reader converted can lack a text, as when a trace does not record content."""
    if not sample.prompt and "prompt" in options.required:
        if sample.replaced_keys is None:
            return RowError("the prompt is empty", "Give every row a `prompt` that is not empty")
        return RowError(
            "it has no prompt", "Record the model's input, or name the batch's input file", "no_prompt"
        )
    has_no_reply = sample.drop_reason == "no_reply" or not (
        sample.has_response or sample.replaced_keys is None
    )
    if has_no_reply and "response" in options.required:
        return RowError("it has no response", "Record the model's output, or name its file", "no_reply")
    return None


def _has_label(sample: Sample, options: ReadOptions) -> bool:
    return Schema(list(sample.fields), options).has_field("oracle_label")


def _scan_into(entries: list[Sample], rows: Rows, options: ReadOptions) -> Log:
    """Append every sample to `entries`. The table has its index there in place of a text's offset."""

    def store_batch(samples: list[Sample], _: Names) -> Table:
        table = create_table(samples)
        for side, texts in (
            ("prompt", [s.prompt for s in samples]),
            ("answer", [s.response for s in samples]),
        ):
            table[side] = np.array(list(map(hash, texts))).view(np.uint64)
            table[f"{side}_text"] = [
                (index, len(as_json(text))) for index, text in enumerate(texts, len(entries))
            ]
            table[f"{side}_form"] = [TEXT if text else BLANK for text in texts]
        entries.extend(samples)
        return table

    options = detect_side_files(rows, options._replace(reads_scores=True))
    sources = [*(read_part(Part(path)) for path in rows.files), rows.in_memory()]
    shards = (scan(source, options, store_batch) for source in sources)
    return merge_shards(enumerate(shards), rows, options.skips_unreadable)


def _apply_join(index: int, entries: list[Sample], table: Table, spans: SpanIndex) -> Sample:
    """The sample with the prompt of its request, and the fields and group of the spans around it."""
    sample = entries[index]
    prompt_index, reason_code = int(table["prompt_text"][index, 0]), int(table["drop_reason"][index])
    sample.prompt, sample.drop_reason = entries[prompt_index].prompt, DROP_REASONS[reason_code]
    for enclosing in (entries[row] for row in spans.list_enclosing_rows(index)):
        sample.fields, sample.group = enclosing.fields | sample.fields, sample.group or enclosing.group
    return sample


def _list_scores(log: Log) -> dict[int, Row]:
    """Each sample's logged scores as fields, by its index."""
    labels, scores = log.metrics.labels(), dict[int, Row]()
    for index, metric, value, _ in log.scores.tolist():
        name = labels[metric][0]
        scores.setdefault(index, {})["thumb" if name == THUMB else name] = None if isnan(value) else value
    return scores


def _report_unusable(errors: RowErrors, log: Log, has_samples: bool) -> None:
    if errors and not has_samples:
        raise errors[0][1].at(errors[0][0])
    counts = Counter(error.reason for _, error in errors)
    for reason, count in counts.items():
        location, error = next(item for item in errors if item[1].reason == reason)
        notice(f"{location}: skipped, because {error.cause}. Rows skipped for that reason: {count:,}.")
    if unmatched := [drop for drop in log.drops if drop.reason == "unmatched_score"]:
        first = Location(unmatched[0].file, unmatched[0].line, unmatched[0].record)
        notice(
            f"{first}: this score matches no response. Scores skipped for that reason: {len(unmatched):,}."
        )
