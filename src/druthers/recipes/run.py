"""`druthers run`: a whole study from one recipe. Run again, it does only what has changed."""

import os
import platform
import shutil
import time
from contextlib import nullcontext, suppress
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec

from druthers.errors import InputError, require, require_extra
from druthers.evaluation.table import labels_beside
from druthers.files import Output, PathLike, claimed, write_jsonl
from druthers.inference.tools import Toolbox
from druthers.judges.kinds import Comparer
from druthers.judges.naming import opened
from druthers.models.template_file import read_chat_template
from druthers.recipes.compare import compare
from druthers.recipes.study.arms import tune
from druthers.recipes.study.examining import examine
from druthers.recipes.study.prompts import Prompts, read_prompts
from druthers.recipes.study.recipe import Recipe, listed, read_recipe
from druthers.recipes.study.stages import Stages, stamp
from druthers.recipes.study.steps import BASE, Steps
from druthers.recipes.study.tables import under
from druthers.recipes.train import FILES
from druthers.records import Row, digest
from druthers.report.run_results import RunResult

SAMPLES, GENERAL_SAMPLES, REPORT, RECORD = "samples.jsonl", "general_samples.jsonl", "report.html", "run.json"


def run(
    recipe: PathLike, *, out: PathLike | None = None, seed: int | None = None, dry_run: bool = False
) -> RunResult:
    """Tune every arm, then compare them all on test prompts. `out` is by default beside the recipe."""
    started, file = time.perf_counter(), Path(recipe)
    study, folder = read_recipe(file), Path(out or file.with_suffix(".out"))
    require(seed is None or 0 <= seed <= 2**32, "--seed", seed, "a whole number from 0 to 2^32")
    study.seed = study.seed if seed is None else seed
    inputs = _data_files(study)
    Output(folder, [SAMPLES, GENERAL_SAMPLES, REPORT, RECORD], [file, *inputs])
    prompts = read_prompts(study, file)
    stages = Stages(folder / "stages", dry_run, cache(partial(_check_models, study, prompts, file)))
    steps = Steps(study, prompts, stages)
    with nullcontext() if dry_run else claimed(folder):
        arms = {name: tune(steps, name, arm) for name, arm in study.arms.items()}
        answers = examine(steps, {name: Path(arm.adapter) for name, arm in arms.items()})
        result = RunResult(
            dry_run=dry_run,
            about=study.about,
            prompts={use: len(questions) for use, questions in prompts._asdict().items()},
            stages=list(stages.log.values()),
            judge_calls=sum(stage.judge_calls for stage in stages.log.values()),
            arms=arms,
            record=_record(study, prompts, [file, *inputs]),
        )
        if not dry_run:
            _conclude(study, result, folder, *answers, started)
    return result


def _conclude(
    study: Recipe, result: RunResult, folder: Path, answers: list[Row], general: list[Row], started: float
) -> None:
    from druthers.report.pages import study_page

    kept = [f"adapters/{arm}/{name}" for arm in result.arms for name in FILES]
    with Output(folder, [*kept, SAMPLES, GENERAL_SAMPLES]).staged() as scratch:
        for name, arm in result.arms.items():
            shutil.copytree(arm.adapter, scratch / "adapters" / name, ignore=shutil.ignore_patterns(".*"))
            arm.adapter = os.fspath(folder / "adapters" / name)
        for name, rows in ((SAMPLES, answers), (GENERAL_SAMPLES, general)):
            adapters = (
                {"adapter": result.arms[row["policy"]].adapter} if row["policy"] != BASE else {}
                for row in rows
            )
            write_jsonl(scratch / name, map(dict.__or__, rows, adapters, strict=True))
    result.comparison = compare(
        folder / SAMPLES,
        general=folder / GENERAL_SAMPLES if general else None,
        allow=study.evaluate.allow,
        alpha=study.evaluate.alpha,
        margin=study.evaluate.margin,
        one_look=not labels_beside(folder / SAMPLES).exists(),  # the recipe fixed their number
    )
    result.evaluation, result.report = result.comparison.evaluation, os.fspath(folder / REPORT)
    with Output(folder, [REPORT, RECORD]).staged() as scratch:
        (scratch / REPORT).write_text(study_page(result.comparison, result), encoding="utf-8")
        result.seconds = time.perf_counter() - started
        (scratch / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(result)))


def _check_models(study: Recipe, prompts: Prompts, file: Path) -> None:
    """Before the first stage, so that a wrong name does not show only after hours."""
    require_extra("train")
    from druthers.models.loading import LocalModel

    with under((f"{file}, model", ())):
        LocalModel(study.model, chat_template=read_chat_template(study.chat_template))
    if study.sample.tools:
        with under((f"{file}, sample.tools", ())):
            Toolbox(Path(study.sample.tools))
    for key, judging in study.judgings.items():
        with under((f"{file}, {key}", ())), opened(judging.judges, judging.options) as judges:
            for judge in judges:
                if isinstance(judge, Comparer) and not judging.pairwise:
                    remedy = "Set pairwise = true, or as an oracle use one that scores an answer alone"
                    raise InputError(judge.name, "this judge compares two answers", remedy)
                for question in prompts.test + (prompts.train if key.startswith("arms") else []):
                    made = {"response": "", "finish_reason": "stop", "policy": BASE, "draw_idx": 0}
                    judge.seen(msgspec.structs.replace(question.sample, fields=question.row | made))


def _data_files(study: Recipe) -> list[Path]:
    names: list[object] = [*listed(study.prompts), study.test, study.validation, study.general]
    names += [study.chat_template, study.sample.tools]
    names += [name for arm in study.arms.values() for name in (*listed(arm.logs), arm.rubric, arm.fit)]
    return [Path(name) for name in dict.fromkeys(names) if isinstance(name, str)]


def _record(study: Recipe, prompts: Prompts, files: list[Path]) -> Row:
    versions = {"python": platform.python_version()}
    for package in ("druthers", "torch", "transformers", "peft"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "versions": versions,
        "seed": study.seed,
        "sha256": {str(file): stamp(file) for file in files},
        "prompt_sets": {
            use: digest([each.row for each in found]) for use, found in prompts._asdict().items()
        },
        "recipe": msgspec.to_builtins(study),
    }
