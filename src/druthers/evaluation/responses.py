"""Samples with their texts, for `compare`. Policies and prompts are matched as `evaluate` matches them."""

from collections.abc import Iterator, Sequence
from math import isnan, nan
from typing import Any, NamedTuple

from druthers.errors import InputError
from druthers.readers.options import LOGGER, TARGETS, ReadOptions
from druthers.readers.sample_rows import get_field, make_missing_field_error
from druthers.readers.samples import SampleBatch, get_file_policy, get_prompt_ids, get_rows, normalize_name
from druthers.readers.schema import infer_schema
from druthers.readers.score_values import read_numbers
from druthers.readers.values import as_text, number, plain_name, structured
from druthers.records import Location, Sample, as_transcript, get_response_messages

MOST_POLICIES = 20


class ComparedSample(NamedTuple):
    """A sample, with the values that metrics and checks read from its fields."""

    sample: Sample
    text: str  # what the assistant wrote, without any other turns of an episode
    references: list[str]
    context: str
    score: float  # NaN for none, here and below
    label: float
    log_ratio: float  # of its own policy to the baseline, at the temperature that it was drawn with
    dimensions: dict[str, float]
    judges: dict[str, float]  # further scores, by judge
    training_judge: str  # the one of those that its policy was tuned on
    adapter: str
    is_stored_label: bool
    only_a_label: bool


def read_responses(batches: Sequence[SampleBatch], source: str, options: ReadOptions) -> list[ComparedSample]:
    """Beside judged rows, those with a label and no judge score are labels and not responses."""
    responses = [response for batch in batches for response in _read_batch(batch, options)]
    if not responses:
        hint = "Give samples, as `druthers sample` writes them, or use --field response=NAME or messages=NAME"
        if not batches:
            raise InputError(source, "there are no rows", hint)
        row = batches[0].samples[0].fields
        raise make_missing_field_error(row, Location(batches[0].file, batches[0].lines[0]), "response", hint)
    has_judge = not all(isnan(response.score) for response in responses)
    responses = [r for r in responses if not (r.only_a_label if has_judge else r.is_stored_label)]
    if len({response.sample.policy for response in responses}) > MOST_POLICIES:
        hint = "Give fewer, or name the right field with --field policy=NAME"
        raise InputError(source, f"there are over {MOST_POLICIES} policies", hint)
    return responses


def _read_batch(batch: SampleBatch, options: ReadOptions) -> Iterator[ComparedSample]:
    rows = get_rows(batch)
    schema = infer_schema(rows, options)

    def get_column(field: str) -> list[Any]:
        return schema.get_column(rows, field) or [None] * len(rows)

    def read_named_numbers(field: str) -> list[dict[str, float]]:
        flattened = schema.get_flattened_columns(rows, field)
        return [
            _numbers_in(value) | _numbers_in({name: values[index] for name, values in flattened.items()})
            for index, value in enumerate(get_column(field))
        ]

    prompt_ids, policies = get_prompt_ids(batch, get_column("prompt_id")), get_column("policy")
    scores = read_numbers(get_column("judge_score"))
    labels = read_numbers(get_column("oracle_label"), verdicts=True)
    has_label, has_score = (schema.get_presence(rows, field) for field in ("oracle_label", "judge_score"))
    drawn, scored = (read_numbers(get_column(field)) for field in ("temperature", "logprob_temperature"))
    loggers, targets = read_numbers(get_column(LOGGER)), read_named_numbers(TARGETS)
    dimensions, judges = read_named_numbers("judge_dimensions"), read_named_numbers("judge_scores")
    references, contexts, label_batches = map(get_column, ("reference", "context", "label_batch"))
    trainers, adapters, file_policy = (
        get_column("training_judge"),
        get_column("adapter"),
        get_file_policy(batch.file),
    )
    for n, sample in enumerate(batch.samples):
        if not sample.has_response:
            continue
        if not prompt_ids[n]:
            hint = "Give one or a `prompt`, or use --field prompt_id=NAME"
            raise make_missing_field_error(rows[n], Location(batch.file, batch.lines[n]), "prompt_id", hint)
        sample.prompt_id, sample.policy = prompt_ids[n], normalize_name(as_text(policies[n]) or file_policy)
        listed = structured(references[n])
        alike = (number(drawn[n]), number(scored[n])) in ((None, None), (1, None)) or drawn[n] == scored[n]
        turns = [turn for turn in get_response_messages(sample.response) if turn.role == "assistant"]
        yield ComparedSample(
            sample,
            sample.response
            if isinstance(sample.response, str)
            else "\n\n".join(as_transcript((t,)) for t in turns),
            list(filter(None, map(as_text, listed if isinstance(listed, list) else [references[n]]))),
            as_text(contexts[n] or get_field(rows[n], "context")),
            scores[n],
            labels[n],
            targets[n].get(sample.policy, nan) - loggers[n] if alike else nan,
            {plain_name(name): value for name, value in dimensions[n].items()},
            judges[n],
            as_text(trainers[n]),
            as_text(adapters[n]),
            label_batches[n] is not None,
            has_label[n] and not has_score[n],
        )


def _numbers_in(given: Any) -> dict[str, float]:
    items = found.items() if isinstance(found := structured(given), dict) else ()
    return {name: value for name, each in items if (value := number(each)) is not None}
