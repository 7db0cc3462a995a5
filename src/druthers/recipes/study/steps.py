"""Each command as a stage: what decides its output, and the call that makes it."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from druthers.datasets.adversarial import adversarial_pairs
from druthers.datasets.identity import question_key
from druthers.datasets.results import BuildResult
from druthers.files import Output, write_jsonl
from druthers.readers.options import FIELD_NAMES
from druthers.readers.preferences import read_pair
from druthers.readers.samples import read_sample
from druthers.readers.source import Rows
from druthers.readers.values import plain_name
from druthers.recipes.build import build
from druthers.recipes.judge import JudgeResult, judge
from druthers.recipes.logprobs import LogprobsResult, logprobs
from druthers.recipes.sample import SampleResult, sample
from druthers.recipes.study.prompts import Prompts, Question
from druthers.recipes.study.recipe import Judging, Recipe
from druthers.recipes.study.stages import Made, Stages, named_stamp, stamp
from druthers.recipes.train import train
from druthers.records import ADAPTER_FILES, Location, Row
from druthers.training.results import TrainResult

BASE = "base"
BUILD_VERSION = 2  # of the rules by which `build` reads a log; an earlier one's datasets are not reused


class Steps:
    def __init__(self, recipe: Recipe, prompts: Prompts, stages: Stages) -> None:
        self.recipe, self.prompts, self.stages = recipe, prompts, stages
        self._model = named_stamp(recipe.model)
        if recipe.chat_template:
            self._model = [self._model, stamp(Path(recipe.chat_template))]

    def sample(
        self,
        title: str,
        questions: Sequence[Question],
        n: int,
        adapter: Path | None,
        policy: str,
        turn: int = 0,
        uses_tools: bool = True,
    ) -> Path:
        """Without `uses_tools`, as for prompts from outside the task, the recipe's tools are not offered."""
        rows, settings = [each.row for each in questions], msgspec.structs.asdict(self.recipe.sample)
        tools, max_turns = settings.pop("tools"), settings.pop("max_turns")
        tool_options: Row = {"tools": tools, "max_turns": max_turns} if tools and uses_tools else {}
        settings |= {"n": n, "policy": policy, "seed": self.recipe.seed + turn}
        key = [self._weights(adapter), rows, settings | {"batch_size": None}]
        key += [stamp(Path(tools)), max_turns] if tool_options else []
        # A stage of format version 1 was sampled without these parts of its prompts.
        key += [
            each.sample.prompt for each in questions if each.sample.context or _has_earlier_turns(each.row)
        ]
        options: Row = settings | tool_options | {"chat_template": self.recipe.chat_template}
        if len({row["prompt_id"] for row in rows}) < len(rows):
            options["field"] = {"group": "prompt_id"}
        return self.stages.run(
            f"sample {title}",
            "sample-{}.jsonl",
            key,
            lambda out: sample(rows, model=self.recipe.model, adapter=adapter, out=out, **options),
            SampleResult,
        ).path

    def judge(
        self,
        title: str,
        files: Sequence[Path],
        judging: Judging,
        calls: int,
        baseline: str | None = None,
        only: Sequence[str] | None = None,
    ) -> Made[JudgeResult]:
        """`calls` is for each member of the panel. `only` names the prompts to judge, if not all."""
        settings: Row = msgspec.structs.asdict(judging.alone()) | {"baseline": baseline}
        stamps = {name: named_stamp(settings[name]) for name in ("rubric", "fit") if settings[name]}
        stamps |= {"judge": list(map(named_stamp, judging.judges)), "concurrency": None}
        wanted = set(only or ())

        def work(out: Path) -> JudgeResult:
            rows = [row for _, row in Rows(files) if row["prompt_id"] in wanted] if only else files
            return judge(rows, out=out, **settings)

        calls += 2 * sum(1 for _ in Rows(judging.fit or ()))
        key = [list(map(stamp, files)), settings | stamps, only]
        return self.stages.run(
            f"judge {title}", "judge-{}.jsonl", key, work, JudgeResult, calls * len(judging.judges)
        )

    def build(self, title: str, logs: Sequence[Path], options: Row) -> Made[BuildResult]:
        options = options | {"seed": self.recipe.seed}
        key = [list(map(stamp, logs)), sorted(options.items()), BUILD_VERSION]
        return self.stages.run(
            f"build {title}", "build-{}", key, lambda out: build(logs, out=out, **options), BuildResult
        )

    def training_data(self, title: str, built: Path, tricks: Sequence[str], has_kto: bool) -> Path:
        """A log may hold held-out prompts too, so they are taken out of whatever was built."""
        held_out, seed, names = self.prompts.held_out, self.recipe.seed, _list_training_files(has_kto)

        def work(out: Path) -> list[int]:
            with Output(out, names).staged() as scratch:
                return [write_jsonl(scratch / name, rows(built / name)) for name in names]

        def rows(file: Path) -> list[Row]:
            kept = [row for place, row in Rows(file) if held_out.isdisjoint(_list_question_keys(row, place))]
            return [*kept, *adversarial_pairs(kept, tricks, seed)] if file.stem == "dpo" else kept

        key = [_data_stamp(built, has_kto), sorted(held_out), tricks, seed]
        what = "add adversarial pairs" if tricks else "leave out held-out prompts"
        return self.stages.run(f"{what} {title}", "data-{}", key, work, list[int]).path

    def train(self, title: str, data: Path, adapter: Path | None, options: Row) -> Made[TrainResult]:
        options = options | {"seed": self.recipe.seed}
        model, template = self.recipe.model, self.recipe.chat_template
        return self.stages.run(
            f"train {title}",
            "train-{}",
            [
                self._weights(adapter),
                _data_stamp(data, options.get("loss") == "kto"),
                sorted(options.items()),
            ],
            lambda out: train(data, model=model, adapter=adapter, chat_template=template, out=out, **options),
            TrainResult,
        )

    def logprobs(self, title: str, samples: Path, adapter: Path | None, policy: str | None) -> Path:
        model, temperature = self.recipe.model, self.recipe.sample.temperature
        return self.stages.run(
            f"logprobs {title}",
            "logprobs-{}.jsonl",
            [self._weights(adapter), stamp(samples), policy, temperature],
            lambda out: logprobs(
                samples,
                model=model,
                adapter=adapter,
                policy=policy,
                temperature=temperature,
                chat_template=self.recipe.chat_template,
                out=out,
            ),
            LogprobsResult,
        ).path

    def _weights(self, adapter: Path | None) -> object:
        return [self._model, adapter and [adapter.name, stamp(adapter / ADAPTER_FILES[1])]]


def _list_training_files(has_kto: bool) -> list[str]:
    names = ("dpo", "sft", "kto") if has_kto else ("dpo", "sft")
    return [f"{split}{name}.jsonl" for split in ("", "validation/") for name in names]


def _data_stamp(folder: Path, has_kto: bool) -> list[str]:
    return [stamp(folder / name) for name in _list_training_files(has_kto)]


def _list_question_keys(row: Row, location: Location) -> list[int]:
    """Of a dataset row. The sides of a pair may open with different questions."""
    samples = read_pair(row)[:2] if "chosen" in row else [read_sample(row, location)]
    return [question_key(sample.prompt) for sample in samples]


def _has_earlier_turns(row: Row) -> bool:
    names = (*FIELD_NAMES["history"], *FIELD_NAMES["system"][1:])
    return any(value and plain_name(key) in names for key, value in row.items())
