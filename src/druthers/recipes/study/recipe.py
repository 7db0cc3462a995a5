"""A study as its TOML file describes it. Every mistake that can be seen here is refused here."""

import os
import re
import tomllib
from itertools import product
from math import inf, prod
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import msgspec

from druthers.datasets import settings as building
from druthers.errors import InputError, require
from druthers.evaluation.responses import MOST_POLICIES
from druthers.evaluation.verdict import checked_rule
from druthers.judges.naming import Options, is_model, opened
from druthers.judges.rubric import read_rubric
from druthers.models.served import is_served
from druthers.readers.options import parse_read_options
from druthers.recipes import bundled
from druthers.recipes.build import build
from druthers.recipes.compare import allowed_checks
from druthers.recipes.study.tables import checked, defaults, joined, option_types, under
from druthers.recipes.train import train
from druthers.records import Row
from druthers.training import settings as training

Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
Share = Annotated[float, msgspec.Meta(gt=0, lt=1)]
Names = str | list[str]

MOST_BYTES, MOST_TRIALS = 2**18, 100
GENERAL = Path(bundled.__file__).with_name("general_prompts.jsonl")
TRAIN_TYPES = option_types(train, without=("adapter", "validation", "chat_template", "seed"))
BUILD_TYPES = option_types(build, without=("format", "parquet", "no_clean", "seed", "ray"))


class Sampling(msgspec.Struct):
    n: Count = 4
    max_new_tokens: Count = 256
    temperature: Annotated[float, msgspec.Meta(ge=0, le=100)] = 1.0
    batch_size: Count | None = None
    tools: str | None = None
    max_turns: Count | None = None


class Judging(msgspec.Struct):
    judge: Names = []
    rubric: str | None = None
    pairwise: bool = False
    fit: str | None = None
    max_new_tokens: Count | None = None
    concurrency: Count | None = None

    @property
    def judges(self) -> list[str]:
        return listed(self.judge)

    @property
    def options(self) -> Options:
        return Options(self.rubric, self.pairwise, self.max_new_tokens, self.concurrency)

    def alone(self) -> Judging:
        """Without the other keys of its table."""
        return Judging(**{name: getattr(self, name) for name in Judging.__struct_fields__})


class Arm(Judging):
    logs: Names = []
    prompts: Count | None = None
    sft: bool | Row = False  # a table holds the options of `train` that differ in that stage
    rounds: Annotated[int, msgspec.Meta(ge=1, le=100)] = 1
    adversarial: list[Literal["padded", "dressed-up"]] = []
    build: Row = {}
    train: Row = {}
    sweep: dict[str, Annotated[list[Any], msgspec.Meta(min_length=1)]] = {}

    @property
    def trials(self) -> list[Row]:
        return [dict(zip(self.sweep, values, strict=True)) for values in product(*self.sweep.values())]

    @property
    def losses(self) -> set[str]:
        return {(self.train | trial).get("loss", "dpo") for trial in self.trials}


class Evaluating(Judging):
    oracle: Names = []
    labels: Count | None = None
    n: Count = 2
    alpha: float = 0.05
    margin: float = 0.0
    allow: Names = []


class Recipe(msgspec.Struct, kw_only=True):
    """Its tables hold what TOML gave until `read_recipe` has checked them."""

    model: str = ""
    chat_template: str | None = None
    about: str = ""
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**32)] = 0
    prompts: Names = []
    test: Share | str = 0.3
    validation: Share | str = 0.15
    general: bool | str = True
    sample: Sampling
    evaluate: Evaluating
    arms: dict[str, Arm]

    @property
    def chooses(self) -> bool:
        return any(len(arm.trials) > 1 or arm.rounds > 1 for arm in self.arms.values())

    @property
    def judgings(self) -> dict[str, Judging]:
        """By their keys."""
        found = {f"arms.{name}": arm.alone() for name, arm in self.arms.items()}
        found |= {"evaluate": self.evaluate.alone(), "evaluate.oracle": Judging(self.evaluate.oracle)}
        return {key: judging for key, judging in found.items() if judging.judges}


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else names


def read_recipe(path: Path) -> Recipe:
    """Its paths, which start at the recipe's folder, come back as they can be opened."""
    if not path.is_file():
        raise InputError(path, "no such file", "Give a recipe, such as examples/two_judges.toml")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(path, f"it is over {MOST_BYTES // 1024} KiB", "Keep prompts in files of their own")
    try:
        given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"this is not TOML in UTF-8 ({error})", "Correct it") from None
    try:
        return _recipe(given, path.parent)
    except InputError as error:
        raise InputError(f"{path}, {error.where}", error.cause, error.remedy) from None


def _recipe(given: Row, folder: Path) -> Recipe:
    tables = dict.fromkeys(("sample", "evaluate", "arms", "build", "train"), Row)
    top = checked(given, get_type_hints(Recipe, include_extras=True) | tables, "")
    shared = {
        name: checked(top.pop(name, {}), types, name)
        for name, types in (("build", BUILD_TYPES), ("train", TRAIN_TYPES))
    }
    arms = top.pop("arms", {})
    recipe = Recipe(
        sample=_table(Sampling, top.pop("sample", {}), "sample", folder),
        evaluate=_table(Evaluating, top.pop("evaluate", {}), "evaluate", folder),
        arms={name: _arm(name, table, shared, folder) for name, table in arms.items()},
        **_located(top, "", folder),
    )
    _check_whole(recipe)
    for key, judging in recipe.judgings.items():
        with under((key, ())):
            read_rubric(judging.rubric)
            if cheap := [name for name in judging.judges if not is_model(name)]:
                with opened(cheap, judging.options if cheap == judging.judges else Options()):
                    pass
    return recipe


def _table[Table: msgspec.Struct](kind: type[Table], table: object, key: str, folder: Path) -> Table:
    return kind(**_located(checked(table, get_type_hints(kind, include_extras=True), key), key, folder))


def _arm(name: str, table: object, shared: dict[str, Row], folder: Path) -> Arm:
    key = f"arms.{name:.60}"
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name) or name == "base":
        remedy = "Use up to 40 small letters, digits, - and _, and not `base`"
        raise InputError(key, "this cannot name an arm", remedy)
    arm = _table(Arm, table, key, folder)
    if not (arm.judges or arm.logs):
        raise InputError(key, "it has no source of preferences", "Give it a `judge` or `logs`")
    for option, needs in (("rounds", arm.rounds > 1), ("prompts", arm.prompts)):
        require(
            not needs or bool(arm.judges), f"{key}.{option}", getattr(arm, option), "it only with a `judge`"
        )
    count = prod(map(len, arm.sweep.values()))
    require(count <= MOST_TRIALS, f"{key}.sweep", f"{count:,} trials", f"at most {MOST_TRIALS}")
    own = {
        "build": checked(arm.build, BUILD_TYPES, f"{key}.build"),
        "train": checked(arm.train, TRAIN_TYPES, f"{key}.train"),
    }
    arm.build, arm.train = shared["build"] | own["build"], shared["train"] | own["train"]
    if isinstance(arm.sft, dict):
        arm.sft = checked(arm.sft, TRAIN_TYPES, f"{key}.sft") | {"loss": "sft"}
        with under((f"{key}.sft", arm.sft)):
            training.settings_from(defaults(train) | arm.sft)
    for option, values in arm.sweep.items():
        arm.sweep[option] = [
            checked({option: value}, TRAIN_TYPES, f"{key}.sweep")[option] for value in values
        ]
    with under(("build", shared["build"]), (f"{key}.build", own["build"])):
        building.settings_from(options := defaults(build) | arm.build)
        parse_read_options(options["field"], options["score_scope"], options["score"], options["scale"])
    for trial in arm.trials:
        with under(("train", shared["train"]), (f"{key}.train", own["train"]), (f"{key}.sweep", trial)):
            loss = training.settings_from(defaults(train) | arm.train | trial).loss
            require(loss != "reward", "--loss", loss, "one that trains a policy")
    return arm


def _check_whole(recipe: Recipe) -> None:
    evaluating, arms = recipe.evaluate, recipe.arms.values()
    for key, holds, remedy in (
        ("model", recipe.model, "Name the model to tune: a folder or a Hub id"),
        ("arms", arms, "Add a table such as [arms.tuned], with a `judge` or `logs`"),
        ("evaluate.judge", evaluating.judges, "Name the judge that scores every policy's test answers"),
        ("prompts", recipe.prompts or any(arm.logs for arm in arms), "Name a file of prompts"),
    ):
        if not holds:
            raise InputError(key, "it is missing", remedy)
    require(not is_served(recipe.model), "model", "a served model", "a folder or a Hub id, to train here")
    require(len(arms) < MOST_POLICIES, "arms", f"{len(arms)} arms", f"fewer than {MOST_POLICIES}")
    require(
        bool(evaluating.oracle) or not evaluating.labels,
        "evaluate.labels",
        evaluating.labels,
        "an `oracle` too",
    )
    sampling = recipe.sample
    require(
        bool(sampling.tools) or not sampling.max_turns, "sample.max_turns", sampling.max_turns, "`tools` too"
    )
    if any(arm.judges and arm.losses - {"sft", "kto"} for arm in arms):
        require(recipe.sample.n > 1, "sample.n", 1, "2 or more, since a pair takes two answers")
        require(
            0 < recipe.sample.temperature < inf, "sample.temperature", 0, "more, or all answers are the same"
        )
    with under(("evaluate", ())):
        checked_rule(evaluating.alpha, evaluating.margin, False)
        allowed_checks(evaluating.allow)


def _located(values: Row, table: str, folder: Path) -> Row:
    def file(name: str, key: str) -> str:
        if not (name and os.path.exists(folder / name)):
            raise InputError(
                joined(table, key), f"there is no {folder / name}", "Paths start at the recipe's folder"
            )
        return str(folder / name)

    def judge_or_model(name: str, key: str) -> str:
        if match := re.fullmatch(r"(schema:)(.*)()|(?!regex:|exact:|tool_call:)()(.*\.py)(:\w+)", name):
            before, path, after = (part for part in match.groups() if part is not None)
            return before + file(path, key) + after
        return str(folder / name) if name and os.path.exists(folder / name) else name

    finders = dict.fromkeys(("prompts", "test", "validation", "general", "logs", "rubric", "fit"), file)
    finders |= dict.fromkeys(("tools", "chat_template"), file)
    finders |= dict.fromkeys(("model", "judge", "oracle"), judge_or_model)
    for key in values.keys() & finders.keys():
        if isinstance(value := values[key], str | list):
            found = [finders[key](name, key) for name in listed(value)]
            values[key] = found[0] if isinstance(value, str) else found
    return values
