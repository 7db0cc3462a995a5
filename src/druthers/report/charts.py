"""Charts as SVG text, to go inside a page that needs no other file."""

from collections.abc import Mapping, Sequence
from io import StringIO

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from druthers.evaluation.results import Interval
from druthers.training.results import Metrics

BLUE, ORANGE, GREY = "#1f64a8", "#c8641b", "#8a949e"
COLOURS = (BLUE, ORANGE, "#2e8b57", "#7b52ab")
LABEL_LENGTH = 36
# Each line's split, metric and label.
CURVES = {
    **{
        name.capitalize(): [(split, name, split) for split in ("train", "validation")]
        for name in ("loss", "margin", "accuracy")
    },
    "Log-probability per token": [("train", f"{side}_logprob", side) for side in ("chosen", "rejected")],
    "Gradient norm": [("train", "gradient_norm", "")],
    "Learning rate": [("train", "learning_rate", "")],
    "Tokens a second": [("train", "tokens_per_second", "")],
    "Peak memory, MB": [("train", "peak_megabytes", "")],
}
styled = matplotlib.rc_context(
    {
        "svg.fonttype": "none",
        "svg.hashsalt": "druthers",  # fixed ids, so that the same input gives the same page
        "text.parse_math": False,
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "legend.frameon": False,
    }
)


@styled
def training_charts(history: Sequence[Metrics], titles: Sequence[str] = tuple(CURVES)) -> list[str]:
    charts = []
    for title in titles:
        axes = new_axes(2.7, 2.2)
        for (split, name, label), colour in zip(CURVES[title], (BLUE, ORANGE), strict=False):
            points = [
                (m.step, value)
                for m in history
                if m.split == split and (value := getattr(m, name)) is not None
            ]
            if points:
                line = "o-" if len(points) < 12 else "-"
                axes.plot(*zip(*points, strict=True), line, color=colour, label=label, markersize=3)
        if axes.lines:
            axes.set(title=title, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            if title == "Accuracy":
                axes.set_ylim(0, 1.05)
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            if len(axes.lines) > 1:
                axes.legend()
            charts.append(as_svg(axes))
    return charts


@styled
def forest_chart(
    intervals: Mapping[str, Interval | None],
    title: str,
    line: float | None = None,
    percent: bool = False,
    width: float = 4.8,
) -> str:
    """One row for each name that has an interval, and a dashed line at `line`."""
    if not (rows := {name: found for name, found in intervals.items() if found}):
        return ""
    axes = new_axes(width, 0.75 + 0.24 * len(rows))
    if line is not None:
        axes.axvline(line, color=GREY, linestyle="--", linewidth=1)
    axes.hlines(range(len(rows)), [r.low for r in rows.values()], [r.high for r in rows.values()], BLUE)
    axes.plot([r.estimate for r in rows.values()], range(len(rows)), "o", color=BLUE, markersize=4)
    axes.set_yticks(range(len(rows)), [short(name, int(width * 10) - 12) for name in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5))
    axes.set_title(title, wrap=True)
    axes.xaxis.set_major_locator(MaxNLocator(int(width) + 1))
    if percent:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return as_svg(axes)


def new_axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").subplots()


def as_svg(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    text = StringIO()
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def short(label: str, most: int = LABEL_LENGTH) -> str:
    label = "".join(char if char.isprintable() else " " for char in label)
    return label if len(label) <= most else label[: most - 1] + "…"
