"""What `run` returns, and its report shows."""

import msgspec

from druthers.datasets.results import BuildResult
from druthers.evaluation.results import Evaluation
from druthers.evaluation.study import Study
from druthers.records import Result, Row
from druthers.training.results import TrainResult


class Stage(msgspec.Struct):
    title: str
    output: str
    reused: bool
    judge_calls: int  # at most, and none if it is reused
    seconds: float = 0


class Trial(msgspec.Struct):
    """One adapter that an arm could have kept."""

    round: int
    settings: Row  # those that the sweep varies
    validation_score: float | None
    kept: bool = False


class ArmResult(msgspec.Struct):
    adapter: str
    trials: list[Trial]
    data: BuildResult | None  # of the kept round; none in a dry run, here and below
    training: TrainResult | None


class RunResult(Result, kw_only=True):
    dry_run: bool
    about: str
    prompts: dict[str, int]  # by use
    stages: list[Stage]
    judge_calls: int
    arms: dict[str, ArmResult]
    evaluation: Evaluation | None = None
    comparison: Study | None = None
    report: str | None = None
    record: Row  # versions, the seed and hashes of the data
    seconds: float = 0

    @property
    def ships(self) -> bool:
        """What `--gate` tests."""
        return bool(self.comparison and self.comparison.ships)
