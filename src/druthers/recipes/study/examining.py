"""Every policy's answers to the test prompts, with all that `compare` reads of them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from druthers.readers.options import LOGGER, TARGETS
from druthers.readers.source import Rows
from druthers.recipes.study.recipe import Judging
from druthers.recipes.study.steps import BASE, Steps
from druthers.records import Row, digest

Answers = dict[tuple[Any, ...], Row]


def examine(steps: Steps, adapters: Mapping[str, Path]) -> tuple[list[Row], list[Row]]:
    """The answers to the test prompts and to the general ones. A dry run has none."""
    recipe, prompts, evaluating = steps.recipe, steps.prompts, steps.recipe.evaluate
    policies: dict[str, Path | None] = {BASE: None, **adapters}
    files = {
        name: steps.sample(f"{name} on test prompts", prompts.test, evaluating.n, adapter, name)
        for name, adapter in policies.items()
    }
    general = [
        steps.sample(f"{name} on general prompts", prompts.general, 1, adapter, name, uses_tools=False)
        for name, adapter in (policies.items() if prompts.general else ())
    ]
    drifts = []
    for name in adapters if recipe.sample.temperature else ():
        under_base = steps.logprobs(f"of {name}'s answers under the base", files[name], None, None)
        drifts.append(steps.logprobs(f"of {name}'s answers under itself", under_base, adapters[name], name))
    judged = _judged(steps, "test answers", files, evaluating.alone())
    by_arm = {
        name: _judged(steps, f"test answers by the judge of {name}", files, arm.alone())
        for name, arm in recipe.arms.items()
        if arm.judges
    }
    labelled = []
    if evaluating.oracle:
        prompt_ids = {each.sample.prompt_id for each in prompts.test}
        ids = sorted(prompt_ids, key=lambda prompt_id: digest([recipe.seed, prompt_id]))
        labelled = _judged(
            steps, "test answers by the oracle", files, Judging(evaluating.oracle), ids[: evaluating.labels]
        )
    if steps.stages.dry:
        return [], []
    answers = _by_answer(judged)
    for key, row in _by_answer(drifts).items():
        answers[key] |= {name: row[name] for name in (LOGGER, TARGETS, "logprob_temperature") if name in row}
    for key, row in _by_answer(labelled).items():
        answers[key]["oracle_label"] = row["judge_score"]
    for arm, outputs in by_arm.items():
        first = next(name for name, others in by_arm.items() if others == outputs)  # arms may share a judge
        for key, row in _by_answer(outputs).items():
            answers[key].setdefault("judge_scores", {})[first] = row["judge_score"]
            answers[key] |= {"training_judge": first} if row["policy"] == arm else {}
    return list(answers.values()), list(_by_answer(general).values())


def _judged(
    steps: Steps, title: str, files: Mapping[str, Path], judging: Judging, only: list[str] | None = None
) -> list[Path]:
    """Policy by policy where a judge scores answers alone, so that a change in one arm redoes no other."""
    answers = len(only or steps.prompts.test) * steps.recipe.evaluate.n
    if judging.pairwise:
        return [steps.judge(title, list(files.values()), judging, 2 * answers * (len(files) - 1), BASE).path]
    return [
        steps.judge(f"{name}'s {title}", [file], judging, answers, only=only).path
        for name, file in files.items()
    ]


def _by_answer(files: Iterable[Path]) -> Answers:
    return {(row["policy"], row["prompt_id"], row["draw_idx"]): row for _, row in Rows(files)}
