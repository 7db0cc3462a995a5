"""The charts of `inspect`."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from druthers.datasets.analysis import Kept, PairColumns
from druthers.report.charts import BLUE, COLOURS, GREY, ORANGE, as_svg, new_axes, short, styled


@styled
def gaps_chart(pairs: PairColumns, labels: Mapping[int, str], sources: Sequence[str]) -> str:
    axes, codes, scored = (
        new_axes(7, 2.4),
        {name: code for code, name in labels.items()},
        ~np.isnan(pairs.gap),
    )
    names = sources[: len(COLOURS)]
    members = [pairs.source == codes[name] for name in names]
    if len(sources) > len(names):
        members, names = [*members, ~np.any(members, axis=0)], [*names, "others"]
    edges = MaxNLocator(24).tick_values(min(0, pairs.gap[scored].min()), max(1e-9, pairs.gap[scored].max()))
    series = [pairs.gap[each & scored] for each in members]
    colours = [*COLOURS, GREY][: len(names)]
    axes.hist(series, np.round(edges, 9).tolist(), stacked=True, color=colours, rwidth=0.9)
    axes.legend(axes.containers, list(map(short, names)), loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
    axes.set(xlabel="score gap", ylabel="pairs")
    _whole_numbers(axes.yaxis)
    return as_svg(axes)


@styled
def kept_chart(kept: Sequence[Kept]) -> str:
    axes = new_axes(7, 2.2)
    bars = axes.bar([f"{each.min_delta:g}" for each in kept], [each.pairs for each in kept], color=BLUE)
    axes.bar_label(bars, fmt="{:,.0f}", padding=2)
    axes.set(xlabel="--min-delta", ylabel="pairs kept", ymargin=0.12)
    _whole_numbers(axes.yaxis)
    return as_svg(axes)


@styled
def lengths_chart(pairs: PairColumns) -> str:
    axes, sides = new_axes(7, 2.4), [pairs.chosen_length, pairs.rejected_length]
    longest = max(24.0, float(np.quantile(np.concatenate(sides), 0.99)))
    edges = MaxNLocator(24, integer=True).tick_values(0, longest)
    clipped = [np.minimum(side, edges[-1]) for side in sides]
    axes.hist(clipped, list(edges), label=["chosen", "rejected"], color=[BLUE, ORANGE])
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    axes.set(xlabel="characters (the last bars hold anything longer)", ylabel="answers")
    _whole_numbers(axes.yaxis)
    return as_svg(axes)


def winners_chart(pairs: PairColumns) -> str:
    lead = pairs.chosen_length - pairs.rejected_length
    counts = {"the longer wins": lead > 0, "the shorter wins": lead < 0, "the same length": lead == 0}
    return counts_chart({f"{name} ({each.mean():.0%})": int(each.sum()) for name, each in counts.items()})


@styled
def counts_chart(counts: Mapping[str, int]) -> str:
    axes = new_axes(7, 0.6 + 0.26 * len(counts))
    axes.bar_label(axes.barh(range(len(counts)), list(counts.values()), color=BLUE), fmt="{:,.0f}", padding=3)
    axes.set_yticks(range(len(counts)), list(map(short, counts)))
    axes.set(xlabel="pairs", xlim=(0, 1.12 * max(1, *counts.values())), ylim=(len(counts) - 0.4, -0.6))
    _whole_numbers(axes.xaxis)
    return as_svg(axes)


def _whole_numbers(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(5, integer=True))
    axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
