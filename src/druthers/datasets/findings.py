"""What in a set of pairs would silently spoil training, and what to do about each thing."""

from math import sqrt

import numpy as np

from druthers.datasets.analysis import PairAnalysis
from druthers.datasets.pair_file import NO_TEXT, PairFile
from druthers.datasets.results import Finding
from druthers.keys import Column, mixed, numbered
from druthers.readers.columns import Table

EXAMPLES = 3
LOPSIDED, STANDARD_ERRORS = 0.65, 2.5
DOMINANT_TASK, DOMINANT_PROMPT, NARROW_GAPS, ENOUGH_PAIRS = 0.8, 0.2, 0.25, 20

# The name of each check, what it finds, and the remedy.
FAULTS = {
    "leaks": (
        "held-out pairs ask a question that another split has too, so scores on them flatter the model",
        "Split by prompt, not by pair, as `druthers build` does",
    ),
    "credentials": (
        "pairs hold what looks like a key or a password, which a model can learn and recite",
        "Revoke those credentials and remove them; `druthers build` masks them, unless --no-clean is given",
    ),
    "contradictions": (
        "pairs are reversed by another pair, directly or round a cycle, so their gradients cancel",
        "Judge those prompts again or drop them; `druthers build` averages repeated scores first",
    ),
    "identical_sides": (
        "pairs have the same text on both sides, and teach nothing",
        "Drop them; `druthers train` and `druthers build` do",
    ),
    "empty_sides": (
        "pairs have an empty side, usually from a failed call",
        "Drop them; `druthers train` and `druthers build` do",
    ),
    "duplicates": (
        "pairs repeat an earlier one, which multiplies its weight",
        "Keep one of each, as `druthers build` does",
    ),
    "ties_or_swaps": (
        "pairs have a chosen answer that scores no higher than the rejected one",
        "Drop the ties, and check that the sides are the right way round",
    ),
}


def faulty_pairs(file: PairFile) -> dict[str, Column]:
    """Which pairs fail each check."""
    pairs = file.located.samples
    chosen, rejected = (mixed(pairs["prompt"], pairs[side]) for side in ("chosen", "rejected"))
    empty = (pairs["chosen"] == NO_TEXT) | (pairs["rejected"] == NO_TEXT)
    identical = (chosen == rejected) & ~empty
    repeated = np.ones(len(pairs), bool)
    repeated[numbered(chosen, rejected).first] = False
    return {
        "leaks": _leaks(pairs, file.labels["train"], file.labels["test"]),
        "credentials": pairs["secret"],
        "contradictions": _in_a_cycle(chosen, rejected) & ~identical & ~empty,
        "identical_sides": identical,
        "empty_sides": empty,
        "duplicates": repeated,
        "ties_or_swaps": pairs["gap"] <= 0,
    }


def findings(file: PairFile, faults: dict[str, Column], analysis: PairAnalysis) -> list[Finding]:
    """The gravest first."""
    found = []
    if file.unreadable:
        (_, first), places = file.unreadable[0], [str(place) for place, _ in file.unreadable]
        problem = f"{len(places):,} rows cannot be read. The first: {first.cause}."
        found.append(Finding("unreadable_rows", len(places), problem, f"{first.remedy}.", places[:EXAMPLES]))
    for name, (problem, remedy) in FAULTS.items():
        if len(rows := np.flatnonzero(faults[name])):
            places = list(map(str, file.located.places(rows[:EXAMPLES])))
            found.append(Finding(name, len(rows), f"{len(rows):,} {problem}.", f"{remedy}.", places))
    return found + _imbalances(file, analysis)


def _leaks(pairs: Table, train: int, test: int) -> Column:
    question, held_out = pairs["question"], pairs["split"] != train
    in_test = pairs["split"] == test
    leaked: Column = held_out & np.isin(question, question[~held_out])
    leaked |= in_test & np.isin(question, question[~in_test])
    return leaked


def _in_a_cycle(chosen: Column, rejected: Column) -> Column:
    from scipy.sparse import coo_array, csgraph

    nodes = numbered(np.concatenate([chosen, rejected]))
    winners, losers = np.split(nodes.number, 2)
    graph = coo_array((np.ones(len(winners)), (winners, losers)), shape=(len(nodes.first),) * 2)
    component = csgraph.connected_components(graph, connection="strong")[1]
    cyclic: Column = component[winners] == component[losers]
    return cyclic


def _imbalances(file: PairFile, analysis: PairAnalysis) -> list[Finding]:
    pairs, found = file.located.samples, []
    longer, shorter = (
        int((sign * (pairs["chosen_length"] - pairs["rejected_length"]) > 0).sum()) for sign in (1, -1)
    )
    unequal, winning = longer + shorter, max(longer, shorter)
    if winning > LOPSIDED * unequal and abs(longer - shorter) > STANDARD_ERRORS * sqrt(unequal):
        side = "longer" if longer > shorter else "shorter"
        problem = f"Where lengths differ, the {side} wins {winning / unequal:.0%}, which is easy to learn."
        remedy = f"Unless {side} is what you want, build with --pairing length-balanced."
        found.append(Finding("length_bias", winning, problem, remedy))
    if len(pairs) < ENOUGH_PAIRS:
        problem = f"There are only {len(pairs)} pairs."
        return [
            *found,
            Finding("few_pairs", len(pairs), problem, "Make more: `druthers sample -n 4`, then `judge`."),
        ]
    prompt = numbered(pairs["prompt"])
    per_prompt = np.bincount(prompt.number)
    if (most := int(per_prompt.max())) > DOMINANT_PROMPT * len(pairs):
        problem, remedy = (
            f"One prompt has {most / len(pairs):.0%} of the pairs.",
            "Add prompts, or lower --max-pairs.",
        )
        place = file.located.place(prompt.first[per_prompt.argmax()])
        found.append(Finding("dominant_prompt", most, problem, remedy, [str(place)]))
    (task, count), *others = analysis.by_task_type.items()
    if others and count > DOMINANT_TASK * len(pairs):
        problem = f"The task type {task} has {count / len(pairs):.0%} of the pairs."
        found.append(Finding("dominant_task", count, problem, "Log more answers to the other tasks."))
    if analysis.score_gaps and len(analysis.kept_by_min_delta) > 1:
        least = analysis.kept_by_min_delta[1].min_delta
        if (narrow := int(((pairs["gap"] > 0) & (pairs["gap"] < least)).sum())) > NARROW_GAPS * len(pairs):
            problem = (
                f"{narrow / len(pairs):.0%} of the gaps are under {least:g}, which may be the judge's noise."
            )
            remedy = f"If scoring an answer twice can differ that much, build with --min-delta {least:g}."
            found.append(Finding("narrow_gaps", narrow, problem, remedy))
    return found
