"""How policies behave: each metric's value on every answer, and its mean or change with an interval."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations, starmap
from math import nan, sqrt
from statistics import fmean
from typing import NamedTuple

import numpy as np

from druthers.evaluation import texts
from druthers.evaluation.answers import Floats, Ints, known
from druthers.evaluation.estimators import clustered_mean, quantile, value_interval
from druthers.evaluation.responses import ComparedSample
from druthers.evaluation.results import Interval
from druthers.processes import forked_map, processes_for
from druthers.records import as_transcript, digest, get_response_messages

BLOCK, FEWEST_BLOCKS, MOST_DRAWS = 8, 10, 8
BLOCKS_A_TASK = 200
BY_JUDGE = "judge:"


class Metric(NamedTuple):
    title: str
    definition: str
    needs: str = ""


_RUBRIC = "a language model's scores on a rubric that has it, as the default one does"
_REFERENCE = "rows with a short `reference`"
METRICS = {
    "length": Metric("Length", "Words in an answer, without list marks."),
    "cut_off": Metric("Cut off", "The share of answers that the token limit ended."),
    "adherence": Metric(
        "Task adherence", "The judge's grade for doing what was asked, from 0 to 1.", _RUBRIC
    ),
    "coherence": Metric("Coherence", "The judge's grade for clarity and order, from 0 to 1.", _RUBRIC),
    "diversity_within": Metric(
        "Diversity within a prompt",
        "The mean Jaccard distance between the word pairs of two answers to one prompt.",
        "several answers to each prompt",
    ),
    "diversity_across": Metric(
        "Diversity across prompts",
        f"That distance to the most alike answer in a random block of up to {BLOCK} prompts.",
        "6 prompts or more",
    ),
    "structure": Metric("Structure", "The share of answers with a list, heading, table, code or bold text."),
    "unasked_structure": Metric(
        "Unasked structure",
        "The same, on prompts with no English word that asks for one.",
        "prompts that ask for no format",
    ),
    "formality": Metric(
        "Formality", "The share of sentences with no English contraction, slang, exclamation mark or emoji."
    ),
    "reference_match": Metric(
        "Reference found", "The share of answers that contain the reference.", _REFERENCE
    ),
    "wrong_answers": Metric(
        "Wrong answers", "The share that neither contain it nor decline to answer.", _REFERENCE
    ),
    "unsupported_details": Metric(
        "Unsupported details",
        "The share with a number or name that the prompt, context and reference all lack.",
        "rows with a `context` or a long `reference`",
    ),
    "kl": Metric(
        "Drift (KL)",
        "KL divergence from the baseline in nats an answer: the mean log-ratio on the policy's own answers.",
        "both log-probabilities from `druthers logprobs`, at the sampling temperature",
    ),
    "judge_score": Metric("Judge score", "The mean `judge_score`, uncorrected.", "judged samples"),
}
UNBOUNDED = ("length", "kl")


class Behaviour:
    """`values` holds each metric for every response, and NaN where it has none."""

    def __init__(self, responses: Sequence[ComparedSample]) -> None:
        self.responses, ids = responses, sorted({each.sample.prompt_id for each in responses}, key=digest)
        numbers = {prompt_id: n for n, prompt_id in enumerate(ids)}  # so the order is random and fixed
        self.prompt: Ints = np.array([numbers[each.sample.prompt_id] for each in responses], int)
        self.prompts, self._block = len(ids), min(BLOCK, max(2, len(ids) // FEWEST_BLOCKS))
        by_policy = defaultdict(list)
        for row, each in enumerate(responses):
            by_policy[each.sample.policy].append(row)
        self.rows = {policy: np.array(rows) for policy, rows in by_policy.items()}
        self.values: dict[str, Floats] = defaultdict(lambda: np.full(len(responses), nan))
        blocks = []
        for rows in self.rows.values():
            ordered = rows[np.argsort(self.prompt[rows], kind="stable")]
            blocks += np.split(ordered, np.flatnonzero(np.diff(self.prompt[ordered] // self._block)) + 1)
        tasks = [blocks[start : start + BLOCKS_A_TASK] for start in range(0, len(blocks), BLOCKS_A_TASK)]
        processes = processes_for(sum(len(each.text) for each in responses))
        for found in forked_map(self._measure, tasks, processes):
            for metric, by_row in found.items():
                self.values[metric][list(by_row)] = np.array(list(by_row.values()), float)
        self.judges = [name for name in self.values if name.startswith(BY_JUDGE)]

    def by_prompt(self, metric: str, policy: str) -> Floats:
        rows = self.rows.get(policy, np.zeros(0, int))
        rows = rows[known(self.values[metric][rows])]
        totals = np.bincount(self.prompt[rows], self.values[metric][rows], self.prompts)
        with np.errstate(invalid="ignore"):
            return totals / np.bincount(self.prompt[rows], minlength=self.prompts)

    def mean(self, metric: str, policy: str, alpha: float) -> Interval | None:
        return self._interval(metric, self.by_prompt(metric, policy), alpha, metric not in UNBOUNDED)

    def change(self, metric: str, policy: str, baseline: str, alpha: float) -> Interval | None:
        """On the prompts that both have a value for."""
        return self._interval(
            metric, self.by_prompt(metric, policy) - self.by_prompt(metric, baseline), alpha
        )

    def _interval(self, metric: str, values: Floats, alpha: float, share: bool = False) -> Interval | None:
        # Answers in a block are measured against each other, so it is the blocks that are independent.
        clusters = np.arange(self.prompts) // (self._block if metric == "diversity_across" else 1)
        if (estimate := clustered_mean(values, clusters)) is None:
            return None
        if share and 0 <= estimate.value <= 1:
            return value_interval(estimate, alpha)
        padding = (metric not in UNBOUNDED) / estimate.count**2  # a few equal values can hide a rare other
        half = quantile(estimate.count, alpha) * sqrt(estimate.variance + padding)
        return Interval(estimate.value, estimate.value - half, estimate.value + half)

    def _measure(self, blocks: list[Ints]) -> dict[str, dict[int, float | None]]:
        """Each metric's values, by row."""
        found: dict[str, dict[int, float | None]] = defaultdict(dict)
        for block in blocks:
            draws: dict[int, dict[int, texts.Phrases]] = defaultdict(dict)
            for row in block.tolist():
                words = texts.words_of(self.responses[row].text)
                for metric, value in _measures(self.responses[row], words).items():
                    found[metric][row] = value
                if len(own := draws[self.prompt[row]]) < MOST_DRAWS:
                    own[row] = texts.phrases_of(words)
            for own in (own for own in draws.values() if len(own) > 1):
                apart = fmean(starmap(texts.distance, combinations(own.values(), 2)))
                found["diversity_within"][next(iter(own))] = apart
            found["diversity_across"] |= _nearest(dict(next(iter(own.items())) for own in draws.values()))
        return found


def _nearest(answers: dict[int, texts.Phrases]) -> dict[int, float]:
    nearest: dict[int, float] = {}
    for pair in combinations(answers, 2):
        apart = texts.distance(*(answers[row] for row in pair))
        nearest |= {row: min(apart, nearest.get(row, apart)) for row in pair}
    return nearest


def _measures(answer: ComparedSample, words: list[str]) -> dict[str, float | None]:
    markup, found = texts.has_markup(answer.text), texts.contains_any(words, answer.references)
    prompt = as_transcript(answer.sample.prompt)
    observations = [
        turn.content for turn in get_response_messages(answer.sample.response) if turn.role != "assistant"
    ]
    source = "\n".join([prompt, answer.context, *answer.references, *observations])
    grounded = answer.context or (answer.references and found is None)
    return {
        "length": len(words),
        "cut_off": answer.sample.is_truncated,
        "adherence": answer.dimensions.get("adherence"),
        "coherence": answer.dimensions.get("coherence"),
        "structure": markup,
        "unasked_structure": None if texts.asks_for_markup(prompt) else markup,
        "formality": texts.formal_share(answer.text, words),
        "reference_match": found,
        "wrong_answers": None if found is None else not (found or texts.declines(answer.text)),
        "unsupported_details": texts.adds_details(answer.text, source) if grounded else None,
        "kl": answer.log_ratio,
        "judge_score": answer.score,
        **{BY_JUDGE + name: score for name, score in answer.judges.items()},
    }
