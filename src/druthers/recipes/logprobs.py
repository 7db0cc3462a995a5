"""`druthers logprobs`: the log-probability of each row's response under a model, by teacher forcing."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from math import inf, isfinite
from typing import Any, NamedTuple

from druthers.cluster import Tool, joined
from druthers.errors import InputError, require, require_extra
from druthers.files import PathLike, claimed
from druthers.models.chat import ChatFormat, Tokens
from druthers.models.served import Server, is_served
from druthers.models.speaking import CONCURRENCY, named_model
from druthers.models.template_file import read_chat_template
from druthers.readers.options import LOGGER, TARGETS, ReadOptions, parse_text_options
from druthers.readers.sample_rows import get_field, remove_fields
from druthers.readers.samples import read_samples
from druthers.readers.score_values import Named
from druthers.readers.source import Rows, Source
from druthers.readers.values import structured
from druthers.records import DroppedRow, Missing, Result, Row, Sample, Usage, digest
from druthers.resuming import Journal, Results, ResumableFile
from druthers.urls import with_urls

# Past this change in a trial token's log-probability, a server has another model under the same name.
ANOTHER_MODEL = 0.25
TEMPERATURE = "logprob_temperature"

Outcome = float | Missing


class LogprobsResult(Result):
    out: str
    field: str
    rows: int
    cached: int  # rows that an earlier run had scored
    missing: list[DroppedRow]
    usage: Usage  # of a server


class Scorer(NamedTuple):
    chat: ChatFormat
    version: Any
    score: Callable[[dict[str, Tokens]], Results]
    usage: Usage


@with_urls
def logprobs(
    samples: Source,
    *,
    model: PathLike,
    out: PathLike,
    policy: str | None = None,
    adapter: PathLike | None = None,
    temperature: float = 1.0,
    chat_template: PathLike | None = None,
    field: Named = None,
    score_scope: str = "turn",
    tokenizer: PathLike | None = None,
    concurrency: int | None = None,
    ray: str | None = None,
) -> LogprobsResult:
    """Copy the rows, with `base_policy_logprob` or the entry of `policy` in `target_policy_logprobs`."""
    (name, adapter), source = named_model(model, adapter), Rows(samples)
    served, template = is_served(name), read_chat_template(chat_template)
    rows = _read_rows(source, parse_text_options(field, score_scope, required=("prompt", "response")))
    for option, value, fits, wanted in (
        ("--tokenizer", tokenizer, served, "it only with a served model"),
        ("--concurrency", concurrency, served and (concurrency or 0) >= 1, "1 or more, with a served model"),
        ("--policy", policy and repr(policy), bool(policy and policy.strip()), "a name"),
    ):
        require(value is None or fits, option, value, wanted)
    fits = temperature == 1 or (0 < temperature < inf and not served)
    require(fits, "--temperature", temperature, "more than 0, and 1 with a served model")
    _require_one_temperature(rows, policy, temperature)
    file = ResumableFile(out, source.files)
    reopen = (
        partial(_served, name, tokenizer, concurrency or CONCURRENCY, template)
        if served
        else partial(_local, name, adapter, temperature, template)
    )
    with claimed(out), reopen() as scorer, joined(ray) as cluster:
        if served:
            scorer = scorer._replace(version=[name, _steady(scorer.version, name, file.cache)])
        if cluster:
            spread = cluster.spread(
                Tool(reopen, "score", not served), lambda each: each.ids[: each.start], scorer.usage
            )
            scorer = scorer._replace(score=spread)
        outcomes, cached = _score(scorer, rows, file.of(served))
    missing = [
        DroppedRow(
            sample.location.file,
            sample.location.line,
            "no_logprob",
            sample.location.record,
            detail=outcome.detail,
        )
        for sample, outcome in zip(rows, outcomes, strict=True)
        if isinstance(outcome, Missing)
    ]
    if len(missing) == len(rows):
        cause = f"no row could be scored, from this one on ({missing[0].detail})"
        raise InputError(rows[0].location, cause, "Check the model, then run the command again")
    noted = {TEMPERATURE: temperature} if temperature != 1 else {}
    filled = (
        _filled(sample.fields, policy, outcome) | noted
        for sample, outcome in zip(rows, outcomes, strict=True)
    )
    file.finish(filled)
    return LogprobsResult(
        str(file.path), f"{TARGETS}.{policy}" if policy else LOGGER, len(rows), cached, missing, scorer.usage
    )


def _score(scorer: Scorer, rows: list[Sample], journal: Journal) -> tuple[list[Outcome], int]:
    """Each sample's total over its assistant turns, and how many samples were cached."""
    jobs: dict[str, Tokens] = {}
    keys_by_sample: list[list[str]] = []
    for sample in rows:
        if not sample.has_response:
            keys_by_sample.append([])
            continue
        sequences = scorer.chat.tokenize_generated(sample.prompt, sample.response, not sample.is_truncated)
        own_jobs = {_make_key(scorer.version, tokens): tokens for tokens in sequences if tokens.target_count}
        jobs |= own_jobs
        keys_by_sample.append(list(own_jobs))
    cached = sum(bool(keys) and all(key in journal.saved for key in keys) for keys in keys_by_sample)
    results = journal.complete(jobs, scorer.score, "Scoring")
    return [_sum_outcomes([results[key] for key in keys]) for keys in keys_by_sample], cached


def _make_key(version: object, tokens: Tokens) -> str:
    """A sequence without a mask has the key of cache format version 1."""
    return digest([version, tokens if tokens.masked_ranges else (tokens.ids, tokens.start)])


def _sum_outcomes(outcomes: list[Outcome]) -> Outcome:
    if not outcomes:
        return Missing("empty", "the response has no token to score")
    failure = next((outcome for outcome in outcomes if isinstance(outcome, Missing)), None)
    return failure or sum(outcome for outcome in outcomes if not isinstance(outcome, Missing))


def _read_rows(source: Rows, options: ReadOptions) -> list[Sample]:
    if not (samples := read_samples(source, options)):
        raise InputError(source.name, "there are no rows", "Give rows with a prompt and a response")
    for sample in samples:
        if not isinstance(structured(get_field(sample.fields, TARGETS)) or {}, dict):
            raise InputError(
                sample.location, f"`{TARGETS}` names no policy", "Make it an object, or delete it"
            )
    return samples


def _require_one_temperature(rows: list[Sample], policy: str | None, temperature: float) -> None:
    """A ratio of log-probabilities at two temperatures would mean nothing."""
    for sample in rows:
        row = sample.fields
        earlier = get_field(row, TEMPERATURE) or 1
        others = (structured(get_field(row, TARGETS)) or {}).keys() - {policy} or (
            policy and get_field(row, LOGGER)
        )
        if others and earlier != temperature:
            cause = f"its other log-probabilities are at temperature {earlier}"
            raise InputError(
                sample.location, cause, "Give the same --temperature, or start from rows without them"
            )


def _filled(row: Row, policy: str | None, outcome: Outcome) -> Row:
    """An earlier value must not show through where there is none now."""
    row, value = remove_fields(row, [TEMPERATURE]), None if isinstance(outcome, Missing) else outcome
    if policy is None:
        return remove_fields(row, [LOGGER]) | {LOGGER: value}
    return remove_fields(row, [TARGETS]) | {
        TARGETS: (structured(get_field(row, TARGETS)) or {}) | {policy: value}
    }


@contextmanager
def _local(name: str, adapter: str | None, temperature: float, template: str | None) -> Iterator[Scorer]:
    require_extra("train")
    from druthers.models.loading import LocalModel
    from druthers.models.logprobs import summed_logprobs

    local = LocalModel(name, adapter, chat_template=template)
    weights = cache(local.load)

    def score(jobs: dict[str, Tokens]) -> Results:
        fitting = {}
        for key, tokens in jobs.items():
            if len(tokens.ids) <= local.context:
                fitting[tokens] = key
            else:
                yield (
                    key,
                    Missing("too_long", f"its {len(tokens.ids):,} tokens pass the model's {local.context:,}"),
                )
        for tokens, total in summed_logprobs(weights(), list(fitting), temperature) if fitting else ():
            yield fitting[tokens], total if isfinite(total) else Missing("error", f"the model gives {total}")

    yield Scorer(local.chat, [local.version, temperature], score, Usage())


@contextmanager
def _served(
    name: str, tokenizer: PathLike | None, concurrency: int, template: str | None
) -> Iterator[Scorer]:
    require_extra("served", also="transformers")
    from druthers.models.echo import Echo
    from druthers.models.finding import load_chat

    with closing(Server(name, concurrency)) as server:
        remedy = "Give the served model's Hub id or folder as --tokenizer, for its chat template"
        chat = load_chat(server.name if tokenizer is None else os.fspath(tokenizer), remedy, template)
        echo = Echo(server, chat)
        yield Scorer(chat, echo.trial_logprobs, partial(server.each, echo.logprob), server.usage)


def _steady(trial: list[float], name: str, journal: Journal) -> object:
    """The trial of an earlier run, while the server's differs from it by no more than rounding."""
    key = digest(["trial", name])
    earlier = zip(journal.saved.get(key, ()), trial, strict=False)
    if max((abs(old - new) for old, new in earlier), default=ANOTHER_MODEL) >= ANOTHER_MODEL:
        list(journal.save(iter([(key, trial)])))
    return journal.saved[key]
