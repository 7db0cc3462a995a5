"""Simulated evaluations whose true answer is known: a base policy, a new one, a judge and an oracle."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from druthers.evaluation.answers import Answers, Floats, Mask, known
from druthers.readers.source import Rows

NAMES = ["base", "new"]
Layout = Callable[[Generator], Mask]


class Draw(NamedTuple):
    """Each is [2, prompts, draws]. A NaN length is a draw that was not made."""

    scores: Floats
    words: Floats
    labels: Floats


class World:
    def draw(self, random: Generator, prompts: int) -> Draw:
        raise NotImplementedError

    @cache  # noqa: B019  worlds are few, and live as long as the program
    def truth(self) -> tuple[float, float]:
        """The new policy's value, and its difference from the base."""
        base, new = self.draw(np.random.default_rng(1), 1_000_000).labels[..., 0].mean(1)
        return new, new - base

    def answers(self, random: Generator, labelled: Mask) -> Answers:
        """`labelled` says which cells of [2, prompts] keep the label of their first draw."""
        scores, words, labels = self.draw(random, labelled.shape[1])
        policy, prompt, draw = np.nonzero(made := known(words))
        label = np.where(labelled[policy, prompt] & (draw == 0), labels[made], np.nan)
        return Answers(NAMES, policy, prompt, scores[made], np.log(5 * words[made]), label, policy < 0)

    def rows(self, layout: Layout, seed: int = 0) -> list[dict[str, Any]]:
        random = np.random.default_rng(seed)
        return as_rows(self.answers(random, layout(random)))


@dataclass(frozen=True)
class Scenario(World):
    gain: float = 0  # in the new policy's real quality
    longer: float = 0  # how much longer its answers are
    taste_for_length: float = 0  # the judge's
    flattery: float = 0  # what the judge gives it for nothing
    pass_level: float | None = None  # for pass/fail labels
    insight: float = 1.2  # how closely the judge follows quality
    most_draws: int = 1  # each prompt has from one to this many
    stars: bool = False  # five-point labels from a careless rater, and a pass/fail judge
    disasters: float = 0  # the share of the new policy's answers that are worthless, unseen by the judge
    unchanged: float = 0  # the share of prompts on which both policies give the same answer

    def draw(self, random: Generator, prompts: int) -> Draw:
        return self._draw(random, prompts)[0]

    def _draw(self, random: Generator, prompts: int) -> tuple[Draw, Floats]:
        """Also the log-ratio of the two policies' probabilities of the base policy's answers."""
        shape = 2, prompts, self.most_draws
        (u, v, a), (e, b, noise, slip) = random.normal(size=(3, prompts, 1)), random.normal(size=(4, *shape))
        shifts, log_ratios = (self.gain / 0.7, self.longer / 0.8, self.flattery / 0.6), np.zeros(shape[1:])
        for trait, shift in zip((e, b, noise), shifts, strict=True):
            trait[1] += shift
            log_ratios += shift * trait[0] - shift**2 / 2
        quality, size = 0.7 * (u + e), 0.6 * a + 0.8 * b
        scores = (
            np.round(20 * expit(1 + self.insight * quality + self.taste_for_length * size + 0.6 * noise)) / 20
        )
        words, labels = np.exp(4.5 + 0.5 * size).round().clip(min=1), expit(0.5 + quality + 0.3 * (v + slip))
        if self.pass_level is not None:
            labels = 1.0 * (random.random(shape) < expit(self.pass_level + 2 * quality + 0.6 * v))
        if self.stars:
            scores, labels = (
                1.0 * (scores > 0.6),
                np.round(4 * labels + random.normal(size=shape)).clip(0, 4) / 4,
            )
        labels[1, random.random(prompts) < self.disasters] = 0
        log_ratios += np.log1p(-self.disasters)
        same = random.random(prompts) < self.unchanged
        for each in (scores, words, labels):
            each[1, same] = each[0, same]
        words[np.arange(self.most_draws) > random.integers(self.most_draws, size=(2, prompts, 1))] = np.nan
        return Draw(scores, words, labels), log_ratios

    def logged(self, random: Generator, labelled: Mask, fresh: bool) -> Answers:
        """The base policy's answers as logs, with the new policy's fresh answers or without."""
        state = random.bit_generator.state
        answers = self.answers(random, labelled)
        random.bit_generator.state = state
        (_, words, _), log_ratios = self._draw(random, labelled.shape[1])
        logged, ratios = answers.policy == 0, np.full(len(answers.policy), np.nan)
        ratios[logged] = log_ratios[known(words[0])]
        kept = logged | fresh
        columns = {
            name: getattr(answers, name)[kept] for name in ("policy", "prompt", "score", "length", "label")
        }
        return replace(answers, **columns, logged=logged[kept], log_ratios={1: ratios[kept]})


@dataclass(frozen=True)
class Tilted(World):
    """Rewards that are known exactly, and log-ratios of standard deviation `spread`."""

    spread: float

    def draw(self, random: Generator, prompts: int) -> Draw:
        trait = random.normal(size=(2, prompts, 1)) + np.reshape([0, self.spread], (2, 1, 1))
        rewards = expit(trait / 2 + random.normal(size=trait.shape))
        return Draw(rewards, np.ones(trait.shape), rewards)

    def logged(self, random: Generator, labelled: Mask, fresh: bool) -> Answers:
        prompts = labelled.shape[1]
        trait, noise = random.normal(size=(2, prompts))
        rewards, zeros = expit(trait / 2 + noise), np.zeros(prompts, int)
        labels, ratios = np.where(labelled[0], rewards, np.nan), self.spread * trait - self.spread**2 / 2
        return Answers(
            NAMES, zeros, np.arange(prompts), rewards, 0.0 * zeros, labels, zeros == 0, {1: ratios}
        )


class Arena(World):
    """Draws, with replacement, from the prompts of CJE's Arena sample that are labelled for both policies."""

    def __init__(self, folder: Path, policy: str) -> None:
        labels = {(row["policy"], row["prompt_id"]): row for _, row in Rows(folder / "extra_labels.jsonl")}
        base, new = (
            {
                row["prompt_id"]: (row["judge_score"], len(row["response"].split()), label)
                for _, row in Rows(folder / "fresh_draws" / f"{name}_responses.jsonl")
                if (label := labels.get((name, row["prompt_id"]), row).get("oracle_label")) is not None
            }
            for name in ("base", policy)
        )
        self._cells = np.array([[base[prompt], new[prompt]] for prompt in base if prompt in new]).T

    def draw(self, random: Generator, prompts: int) -> Draw:
        return Draw(*self._cells[:, :, random.integers(self._cells.shape[2], size=prompts), None])

    def truth(self) -> tuple[float, float]:
        base, new = self._cells[2].mean(1)
        return new, new - base


def as_rows(answers: Answers) -> list[dict[str, Any]]:
    rows = []
    for n, policy in enumerate(answers.policy):
        row = {
            "policy": answers.policies[policy],
            "prompt_id": int(answers.prompt[n]),
            "response": "word " * round(np.exp(answers.length[n]) / 5),
            "judge_score": float(answers.score[n]),
            "oracle_label": float(answers.label[n]) if answers.labelled[n] else None,
        }
        if answers.logged[n]:
            targets = {answers.policies[target]: each[n] - 100 for target, each in answers.log_ratios.items()}
            row |= {"base_policy_logprob": -100.0, "target_policy_logprobs": targets}
        rows.append(row)
    return rows


def nested(base: int, new: int, prompts: int = 1000) -> Layout:
    """Prompts are drawn independently, so the first few are a random sample."""
    return lambda _: np.arange(prompts) < np.array([[base], [new]])


def paired(count: int, prompts: int = 1000) -> Layout:
    return nested(count, count, prompts)


def separate(base: int, new: int, prompts: int = 1000) -> Layout:
    return lambda random: random.permuted(nested(base, new, prompts)(random), axis=1)


GOOD_JUDGE = Scenario(gain=0.15)
MERELY_LONGER = Scenario(longer=1, taste_for_length=0.8)
GAMED_JUDGE = Scenario(gain=-0.3, flattery=1)
PASS_FAIL = Scenario(gain=0.15, pass_level=1)
RARE_FAILURES = Scenario(gain=0.15, pass_level=4)
