"""Each result as tables and sentences, written once for both the terminal and the HTML pages."""

from collections.abc import Sequence
from typing import NamedTuple

from druthers.datasets.analysis import PairAnalysis
from druthers.datasets.results import BuildResult, Inspection
from druthers.training.results import TrainResult


class Table(NamedTuple):
    """The first column names the row, and the others hold figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    shares: Sequence[float] = ()  # of the largest row, for a page to draw as bars


Summary = list[Table | str]


def build_summary(result: BuildResult) -> Summary:
    splits = result.rows
    datasets = [[name, *(f"{counts[name]:,}" for counts in splits.values())] for name in splits["train"]]
    return [
        f"Runs read: {result.runs:,}. Prompts with a usable answer: {result.prompts:,}.",
        Table(["Dataset rows", *splits], datasets),
        *_pairs_summary(result.pairs),
        _counts("Dropped", "rows", result.dropped) if result.dropped else "Nothing was dropped.",
        *result.notes,
    ]


def inspection_summary(result: Inspection) -> Summary:
    splits = ", ".join(f"{count:,} {split}" for split, count in result.rows.items())
    checks = {name.replace("_", " "): count for name, count in result.faults.items()}
    unscored = [] if result.pairs.score_gaps else ["The rows have no scores, so gaps cannot be shown."]
    unsplit = [] if len(result.rows) > 1 else ["Leaks show only when the held-out file is named too."]
    return [
        f"Pairs: {splits}. Prompts: {result.prompts:,}.",
        *_pairs_summary(result.pairs),
        _counts("Check", "pairs failing", checks),
        *unscored,
        *unsplit,
    ]


def _pairs_summary(pairs: PairAnalysis) -> Summary:
    if not (lengths := pairs.lengths):
        return []
    sizes = [f"{lengths.chosen:,.0f}", f"{lengths.rejected:,.0f}", f"{lengths.chosen_longer:.0%}"]
    sampled = lengths.pairs < sum(pairs.by_source.values())
    measure = f"mean characters, in {lengths.pairs:,} random pairs" if sampled else "mean characters"
    summary: Summary = [
        _counts("Source", "pairs", largest(pairs.by_source)),
        _counts("Task type", "pairs", largest(pairs.by_task_type)),
        Table(["Length", "chosen", "rejected", "chosen is longer"], [[measure, *sizes]]),
    ]
    if gaps := pairs.score_gaps:
        spread = [f"{gap:.2f}" for gap in (gaps.min, gaps.max, gaps.mean, gaps.median)]
        summary.append(Table(["Score gap", "min", "max", "mean", "median"], [["points", *spread]]))
    if kept := {f"{each.min_delta:g}": each.pairs for each in pairs.kept_by_min_delta}:
        summary.append(_counts("--min-delta", "pairs kept", kept))
    return summary


def largest(counts: dict[str, int], most: int = 12) -> dict[str, int]:
    """The first few, and the rest as one."""
    items = list(counts.items())
    rest = items[most:]
    return dict(items[:most]) | ({f"({len(rest):,} others)": sum(count for _, count in rest)} if rest else {})


def training_summary(result: TrainResult) -> Summary:
    training = [metrics for metrics in result.history if metrics.split == "train"]
    kept = [m for m in result.history if m.split == "validation" and m.step == result.kept_step]
    paired = training[0].margin is not None
    rows = [
        [
            f"{m.split}, step {m.step}",
            f"{m.loss:.3f}",
            *([f"{m.margin:z.3f}", f"{m.accuracy:.0%}"] if paired else []),
        ]
        for m in [training[0], *training[1:][-1:], *kept]
    ]
    unit = "pairs" if paired and result.loss != "kto" else "rows"
    summary: Summary = [
        f"Trained {result.trainable_parameters:,} parameters on {result.pairs:,} {unit} "
        f"in {result.seconds:.0f} s "
        f"({result.pairs_per_second:.2f} a second; {result.loss}, {result.device}, {result.precision}).",
        Table(["Measured on", "loss", *(["margin", "accuracy"] if paired else [])], rows),
    ]
    if result.kept_step < result.steps:
        summary.append(
            f"The adapter is that of step {result.kept_step}, whose validation loss was the lowest."
        )
    return [
        *summary,
        *([_counts("Left out", unit, result.dropped)] if result.dropped else []),
        *result.warnings,
    ]


def _counts(kind: str, unit: str, counts: dict[str, int]) -> Table:
    shares = [count / max(1, *counts.values()) for count in counts.values()]
    return Table([kind, unit], [[name, f"{count:,}"] for name, count in counts.items()], shares)
