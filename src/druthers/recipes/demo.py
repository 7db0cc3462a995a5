"""`druthers demo`: the bundled recipe, from a log to a verdict on prompts that training never saw."""

from pathlib import Path

from druthers.files import PathLike
from druthers.recipes import bundled
from druthers.recipes.run import run
from druthers.report.run_results import RunResult

RECIPE = Path(bundled.__file__).with_name("list_task.toml")


def demo(*, out: PathLike, seed: int = 0) -> RunResult:
    """Build, train, sample, judge, label and compare. Every stage leaves its files under `out`."""
    return run(RECIPE, out=out, seed=seed)
