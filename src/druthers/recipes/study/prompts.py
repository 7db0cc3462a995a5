"""A study's prompts. Those for the test are set aside first, with every respelling of them."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from druthers.datasets.folder import log_files
from druthers.datasets.identity import question_key
from druthers.errors import InputError
from druthers.evaluation.policies import LABELS_FOR_A_VERDICT
from druthers.progress import notice
from druthers.readers.columns import hash_group
from druthers.readers.options import parse_read_options
from druthers.readers.source import Rows
from druthers.recipes.prompt_sets import parse_prompt_options, read_distinct_prompts
from druthers.recipes.study.recipe import GENERAL, Recipe, listed
from druthers.records import Row, Sample, digest

FEWEST_TO_CHOOSE_ON = 5


class Question(NamedTuple):
    key: int  # of its group, or else of its text; the sets are split by it
    text_key: int
    sample: Sample

    @property
    def row(self) -> Row:
        return self.sample.fields | {"prompt_id": self.sample.prompt_id}


class Prompts(NamedTuple):
    train: list[Question]
    validation: list[Question]
    test: list[Question]
    general: list[Question]

    @property
    def held_out(self) -> set[int]:
        return {each.text_key for each in self.validation + self.test + self.general}


def read_prompts(recipe: Recipe, file: Path) -> Prompts:
    """Without a file of prompts, the logs' own are used where any are needed."""
    wanted = {"test": recipe.test} | ({"validation": recipe.validation} if recipe.chooses else {})
    samples = any(arm.judges for arm in recipe.arms.values())
    needs_pool = samples or not all(isinstance(value, str) for value in wanted.values())
    pool = _read(listed(recipe.prompts)) if recipe.prompts else _logged(recipe) if needs_pool else []
    pool.sort(key=lambda each: digest([recipe.seed, each.key]))
    sets = {use: _read([value]) for use, value in wanted.items() if isinstance(value, str)}
    if leaks := len(pool) - len(pool := _without(pool, *sets.values())):
        notice(f"{leaks:,} prompts are also held out, and are not trained on.")
    questions = len({each.key for each in pool})
    for use, share in wanted.items():
        if not isinstance(share, str):
            taken = set(list(dict.fromkeys(each.key for each in pool))[: round(share * questions)])
            sets[use] = [each for each in pool if each.key in taken]
            pool = _without(pool, sets[use])
    general = _read([str(GENERAL) if recipe.general is True else recipe.general]) if recipe.general else []
    validation = _without(sets.get("validation", []), sets["test"])
    prompts = Prompts(pool, validation, sets["test"], _without(general, pool, validation, sets["test"]))
    for key, found, fewest in (
        ("test", prompts.test, LABELS_FOR_A_VERDICT),
        ("validation", validation, FEWEST_TO_CHOOSE_ON * recipe.chooses),
        ("prompts", pool, int(samples)),
        *((f"arms.{name}.prompts", pool, arm.prompts or 0) for name, arm in recipe.arms.items()),
    ):
        if len(found) < fewest:
            cause = f"{len(found):,} prompts are left for it, and it needs {fewest:,}"
            raise InputError(f"{file}, {key}", cause, "Give more prompts, or change the shares held out")
    return prompts


def _read(files: Iterable[str | Path]) -> list[Question]:
    return list(map(_make_question, read_distinct_prompts(Rows(files), parse_prompt_options())))


def _logged(recipe: Recipe) -> list[Question]:
    """The prompts of every arm's logs, read with that arm's `build` options."""
    questions = {}
    for arm in (arm for arm in recipe.arms.values() if arm.logs):
        field, score, scope = (
            arm.build.get("field"),
            arm.build.get("score"),
            arm.build.get("score_scope", "turn"),
        )
        options = parse_read_options(field, scope, score)._replace(reads_scores=False)
        rows = Rows(listed(arm.logs), log_files)
        for sample in read_distinct_prompts(rows, options._replace(skips_unreadable=True)):
            questions[sample.prompt_id, sample.prompt] = _make_question(sample)
    return list(questions.values())


def _make_question(sample: Sample) -> Question:
    text_key = question_key(sample.prompt)
    return Question(hash_group(sample.group) or text_key, text_key, sample)


def _without(questions: list[Question], *others: list[Question]) -> list[Question]:
    """Less those that share a group or a text with any of `others`."""
    taken = {key for other in others for each in other for key in (each.key, each.text_key)}
    return [each for each in questions if taken.isdisjoint((each.key, each.text_key))]
