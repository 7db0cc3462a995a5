"""Tuning one arm: its rounds and its sweep, with every choice made on the validation prompts."""

from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from druthers.datasets.results import BuildResult
from druthers.readers.source import Rows
from druthers.recipes.study.recipe import Arm, listed
from druthers.recipes.study.stages import Made
from druthers.recipes.study.steps import BASE, Steps
from druthers.records import Row
from druthers.report.run_results import ArmResult, Trial
from druthers.training.results import TrainResult
from druthers.training.settings import OF_A_NEW_ADAPTER, TERMS

CANDIDATE = "candidate"


class Candidate(NamedTuple):
    trial: Trial
    trained: Made[TrainResult]
    data: BuildResult | None


def tune(steps: Steps, name: str, arm: Arm) -> ArmResult:
    """The sweep runs in the first round. Later ones go on from the kept adapter, until one gains nothing."""
    trials: list[Trial] = []
    best: Candidate | None = None
    for number in range(1, arm.rounds + 1):
        title = f"for {name}" + f", round {number}" * (arm.rounds > 1)
        latest = best.trained.path if best else None
        built, data = _data(steps, arm, title, number, latest)
        candidates = []
        for settings in [best.trial.settings] if best else arm.trials:
            options, start = arm.train | settings, latest
            varied = title + "".join(f", {option} {value}" for option, value in settings.items())
            if arm.sft and not best:
                imitating = _without(options, (*TERMS, "curriculum")) | {"loss": "sft"}
                imitating |= arm.sft if isinstance(arm.sft, dict) else {}
                start = steps.train(f"on the best answers {title}", data, None, imitating).path
            trained = steps.train(varied, data, start, _without(options, OF_A_NEW_ADAPTER if start else ()))
            score = _score(steps, varied, trained.path) if len(arm.trials) * arm.rounds > 1 else None
            trials.append(Trial(number, settings, score))
            candidates.append(Candidate(trials[-1], trained, built))
        leader = max(candidates, key=lambda each: each.trial.validation_score or 0)
        old, new = best.trial.validation_score if best else None, leader.trial.validation_score
        if old is not None and new is not None and new <= old:
            break
        best = leader
    assert best is not None
    best.trial.kept = True
    return ArmResult(str(best.trained.path), trials, best.data, best.trained.result)


def _data(
    steps: Steps, arm: Arm, title: str, number: int, latest: Path | None
) -> tuple[BuildResult | None, Path]:
    # Before pairs, each prompt's best answer is imitated. KTO needs the threshold for its labels.
    imitates_best = arm.sft and "kto" not in arm.losses
    options = ({"best_of_n": True, "min_score": 0.0} if imitates_best else {}) | arm.build
    if arm.logs and number == 1:
        logs = list(map(Path, listed(arm.logs)))
    else:
        questions, n = steps.prompts.train[: arm.prompts], steps.recipe.sample.n
        about = title if latest else f"the base on {len(questions):,} training prompts"
        samples = steps.sample(about, questions, n, latest, "tuned" if latest else BASE, number - 1)
        logs = [steps.judge(title, [samples], arm, len(questions) * n * (n - 1 if arm.pairwise else 1)).path]
        options = _without(options, ("field", "score", "scale", "score_scope") if arm.logs else ())
        if any(question.sample.group for question in questions):
            options["field"] = "group=prompt_id"
    built = steps.build(title, logs, options)
    return built.result, steps.training_data(title, built.path, arm.adversarial, "kto" in arm.losses)


def _score(steps: Steps, title: str, adapter: Path) -> float | None:
    """By the evaluation's judge, since the arm's own would favour the adapter that games it most."""
    evaluating, questions = steps.recipe.evaluate, steps.prompts.validation
    title, pairwise = f"on validation prompts {title}", evaluating.pairwise
    files = [steps.sample(title, questions, evaluating.n, adapter, CANDIDATE)]
    if pairwise:
        files.append(steps.sample("the base on validation prompts", questions, evaluating.n, None, BASE))
    calls = len(questions) * evaluating.n * len(files)
    judged = steps.judge(title, files, evaluating, calls, BASE if pairwise else None)
    if judged.result is None:
        return None
    scores = [row["judge_score"] for _, row in Rows(judged.path) if row["policy"] == CANDIDATE]
    return fmean([score for score in scores if score is not None] or [0])


def _without(options: Row, names: tuple[str, ...]) -> Row:
    return {name: value for name, value in options.items() if name not in names}
