"""`druthers judge`: a score for every sample, from one judge or a panel."""

from collections import Counter
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from druthers.cluster import joined
from druthers.errors import InputError, require
from druthers.files import OutputFile, PathLike, claimed, write_jsonl
from druthers.judges import panel
from druthers.judges.bench import Bench, with_score
from druthers.judges.contests import AgainstBaseline, RoundRobin
from druthers.judges.naming import Judges, Options, opened
from druthers.judges.recorded import WORDS, verdict_fields
from druthers.readers.options import ReadOptions, parse_text_options
from druthers.readers.pairwise import labelled, read_duels
from druthers.readers.sample_rows import remove_fields, remove_response_fields
from druthers.readers.samples import read_samples
from druthers.readers.score_values import Named
from druthers.readers.source import Rows, Source
from druthers.records import Result, Row, Sample, Usage, to_field
from druthers.resuming import ResumableFile
from druthers.urls import with_urls

GIVE_SAMPLES = "Give samples, as `druthers sample` writes them"


class JudgeResult(Result, kw_only=True):
    out: str
    judge: str
    samples: int
    failures: int  # samples left without a score
    mean_score: float
    failed_calls: dict[str, int]  # by cause
    pairs: dict[str, int]  # decided, tie, cycle and missing
    weights: dict[str, float] | None
    usage: Usage
    cached: int  # results that an earlier run had saved
    notes: list[str]


@with_urls
def judge(
    samples: Source,
    *,
    judge: Judges,
    out: PathLike,
    oracle: bool = False,
    field: Named = None,
    score_scope: str = "turn",
    rubric: PathLike | None = None,
    pairwise: bool = False,
    baseline: str | None = None,
    pairs: PathLike | None = None,
    fit: Source | None = None,
    max_new_tokens: int | None = None,
    concurrency: int | None = None,
    ray: str | None = None,
) -> JudgeResult:
    """Copy the samples, with a `judge_score` each. Where a judge fails, the score is null, never low.

    With `oracle`, the judge is the ground truth, and its score is written as `oracle_label`.
    """
    source, fitting = Rows(samples), Rows(() if fit is None else fit)
    answers = _read_answers(source, parse_text_options(field, score_scope, required=("response",)))
    labels = [] if fit is None else labelled(read_duels(fitting), fitting.name, panel.FEWEST_LABELS)
    pairwise = pairwise or baseline is not None or pairs is not None
    with (
        opened(judge, Options(rubric, pairwise, max_new_tokens, concurrency)) as judges,
        claimed(out),
        joined(ray) as cluster,
    ):
        require(fit is None or len(judges) > 1, "--fit", fitting.name, "it only with several judges")
        inputs = [*source.files, *fitting.files, *(file for each in judges for file in each.files)]
        file = ResumableFile(out, inputs)
        pair_file = None if pairs is None else OutputFile(pairs, inputs)
        if pair_file and pair_file.path.resolve() == file.path.resolve():
            raise InputError("--pairs", "it is the same file as --out", "Name another")
        bench = Bench(judges, file, cluster)
        contest = _contest(answers, baseline, source.name) if pairwise or bench.compares else None
        require(
            not (oracle and contest), "--oracle", "a comparison", "it a judge that scores a response alone"
        )
        bench.check(answers)
        if labels:
            bench.fit(labels, fitting.name, pairwise=contest is not None)
        rows, duels, notes = _compared(bench, answers, contest) if contest else _scored(bench, answers)
    scores = [row["judge_score"] for row in rows if row["judge_score"] is not None]
    if not scores:
        cause = f"no row has a score, from this one on ({rows[0]['judge_error']})"
        raise InputError(answers[0].location, cause, "Repair the judges, or use others")
    if pair_file:
        with pair_file.staged() as scratch:
            write_jsonl(scratch, duels)
    originals = [answer.fields for answer in answers]
    file.finish(map(_to_label_row, originals, rows, strict=True) if oracle else rows)
    outcomes = {"a": "decided", "b": "decided", None: "missing"}
    weights = () if bench.weights is None else bench.weights.tolist()
    return JudgeResult(
        out=str(file.path),
        judge=rows[0]["judge"],
        samples=len(rows),
        failures=len(rows) - len(scores),
        mean_score=fmean(scores),
        failed_calls=dict(bench.failures),
        pairs=dict(Counter(str(outcomes.get(duel["preferred"], duel["preferred"])) for duel in duels)),
        weights={each.name: weight for each, weight in zip(judges, weights, strict=False)} or None,
        usage=bench.usage,
        cached=file.reused,
        notes=[*notes, *(note for each in judges for note in each.notes())],
    )


def _read_answers(source: Rows, options: ReadOptions) -> list[Sample]:
    if not (samples := read_samples(source, options)):
        raise InputError(source.name, "there are no rows", GIVE_SAMPLES)
    for sample in samples:
        # The output's name no longer tells the policy, where it joins files or converts a log.
        if len(source.files) > 1 or sample.replaced_keys is not None:
            sample.fields["policy"] = sample.policy
    return samples


def _to_label_row(original: Row, judged: Row) -> Row:
    """The score as a label, beside any judge score that the row had."""
    row = remove_fields(original, ("oracle", "oracle_label", "oracle_error"))
    row |= {"oracle": judged["judge"], "oracle_label": judged["judge_score"]}
    return row | {"oracle_error": judged["judge_error"]} if "judge_error" in judged else row


def _contest(answers: list[Sample], baseline: str | None, source: str) -> RoundRobin | AgainstBaseline:
    contest = RoundRobin(answers) if baseline is None else AgainstBaseline(answers, baseline)
    if not contest.pairs:
        remedy = "Sample several answers to each prompt with -n, or give two policies' answers"
        raise InputError(source, "no prompt has two answers to compare", remedy)
    return contest


def _scored(bench: Bench, answers: list[Sample]) -> tuple[list[Row], list[Row], list[str]]:
    unweighted = "With no labels to weigh the judges, an answer has the lowest of its scores. See --fit."
    return bench.judged(answers), [], [unweighted] * (len(bench.judges) > 1 and bench.weights is None)


def _compared(
    bench: Bench, answers: list[Sample], contest: RoundRobin | AgainstBaseline
) -> tuple[list[Row], list[Row], list[str]]:
    """Both orders and every deciding judge must answer, or position or a poor judge would decide alone."""
    # Policies may word a prompt differently, and a judge must not tell them apart by that.
    pairs = [(_move_response(answers[a], answers[b]), answers[b]) for a, b in contest.pairs]
    votes, notes = bench.votes(pairs), []
    deciding = panel.deciding(votes) | (bench.weights is not None)
    verdicts = panel.verdicts(votes, bench.weights)
    verdicts[np.isnan(votes.leans[:, deciding]).any((1, 2))] = np.nan
    if len(bench.judges) > 1 and bench.weights is None:
        names = ", ".join(name for name, decides in zip(votes.judges, deciding, strict=True) if decides)
        notes.append(
            f"With no labels to weigh the judges, these decide where none disagrees: {names}. See --fit."
        )
    scores, in_cycle = contest.outcome(verdicts)
    name = f"{bench.name}, {contest.scale}"
    duels = [
        remove_fields(remove_response_fields(b.fields), ["label"])
        | {
            "a": to_field(a.response),
            "b": to_field(b.response),
            "verdicts": said,
            "preferred": "cycle" if cyclic else WORDS.get(verdict),
        }
        for (a, b), said, verdict, cyclic in zip(
            pairs, verdict_fields(votes), verdicts.tolist(), in_cycle, strict=True
        )
    ]
    return [with_score(a.fields, name, score) for a, score in zip(answers, scores, strict=True)], duels, notes


def _move_response(source: Sample, target: Sample) -> Sample:
    """The response of `source` under the prompt of `target`."""
    if source.prompt == target.prompt:
        return source
    fields = target.fields | {"response": source.fields["response"]}
    return replace(source, prompt=target.prompt, context=target.context, fields=fields)
