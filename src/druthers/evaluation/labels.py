"""Joining rows that hold only a label to the answers that they are about."""

import numpy as np

from druthers.errors import InputError
from druthers.evaluation.answers import Floats, Mask, known
from druthers.evaluation.columns import LABEL_BATCH, NAME_THE_JUDGE
from druthers.evaluation.results import Skipped
from druthers.evaluation.table import Table
from druthers.keys import Column, look_up, mixed


def join_labels(table: Table, answers: Mask) -> tuple[Floats, list[Skipped]]:
    """Each row's label: the mean of its own and those joined to it.

    A label names its answer by policy and prompt and, among several draws, by its `response` or `draw_idx`.
    One whose `response` is no longer there belongs to an earlier sample, and must not pass to the new one.
    """
    label, logged, apart = table["label"], table["logged"], ~table["judged"]
    if not (apart.any() or (logged.any() and not logged.all())):
        return label, []
    policy, has_text = _policies(table, answers), table["text"] != 0
    _migrate_prompt_ids(table, policy, answers)
    by_text = apart & has_text & np.isin(policy, policy[answers & has_text])
    has_draw = known(table["draw_idx"])
    by_draw = apart & has_draw & ~by_text & np.isin(policy, policy[answers & has_draw])
    by_prompt = apart & ~by_text & ~by_draw
    of_the_logs = logged | ~np.isin(policy, policy[answers & ~logged])
    cell = mixed(policy, table["prompt"])
    text_key, side_key = mixed(cell, table["text"]), mixed(cell, of_the_logs)

    totals, counts, matched = np.nan_to_num(label), known(label).astype(float), np.zeros(len(label), bool)
    draw_key = mixed(side_key, np.nan_to_num(table["draw_idx"], nan=-1).view(np.uint64))
    for givers, keys in ((by_text, text_key), (by_draw, draw_key), (by_prompt, side_key)):
        if givers.any():
            matched[givers] = np.isin(keys[givers], keys[answers])
            _add(totals, counts, label, keys, givers, answers)
    # A logged answer that is also among the fresh ones is one answer, with one label.
    _add(totals, counts, label, text_key, answers & has_text & ~logged, answers & logged & (counts == 0))

    repeated, draws = np.unique(side_key[answers & logged], return_counts=True)
    if (unclear := by_prompt & known(label) & np.isin(side_key, repeated[draws > 1])).any():
        cause = "this label could be about any of several logged answers, whose weights differ"
        raise InputError(table.place(unclear.argmax()), cause, "Add its `response` or `draw_idx`")
    _refuse_strays(table, apart & ~matched, matched | answers)
    detail = "Labels that match no scored answer by policy, prompt and response are not used"
    with np.errstate(invalid="ignore"):
        return totals / counts, table.skipped(apart & ~matched & known(label), "unmatched_label", detail)


def _migrate_prompt_ids(table: Table, policy: Column, answers: Mask) -> None:
    """A label that `label` stored under a version 1 prompt id takes the present id of its response."""
    changed = np.flatnonzero(answers & ~table["has_id"] & (table["v1_prompt"] != table["prompt"]))
    stored = np.flatnonzero(known(table[LABEL_BATCH]))
    if len(changed) and len(stored):
        old_keys, first = np.unique(
            mixed(policy, table["v1_prompt"], table["text"])[changed], return_index=True
        )
        positions, is_found = look_up(old_keys, mixed(policy, table["prompt"], table["text"])[stored])
        matches = first[positions[is_found]]
        label_rows, response_rows = stored[is_found], changed[matches]
        table["prompt"][label_rows] = table["prompt"][response_rows]


def _policies(table: Table, answers: Mask) -> Column:
    """With only one policy, a label need not name it, whatever its file is called."""
    policies = np.unique(table["policy"][answers])
    return (
        np.where(table["names_policy"], table["policy"], policies[0])
        if len(policies) == 1
        else table["policy"]
    )


def _add(totals: Floats, counts: Floats, label: Floats, keys: Column, givers: Mask, takers: Mask) -> None:
    if (givers := givers & known(label)).any():
        distinct, group = np.unique(keys[givers], return_inverse=True)
        rows = np.flatnonzero(takers)
        found, hit = look_up(distinct, keys[rows])
        totals[rows[hit]] += np.bincount(group, label[givers])[found[hit]]
        counts[rows[hit]] += np.bincount(group)[found[hit]]


def _refuse_strays(table: Table, unmatched: Mask, used: Mask) -> None:
    """An unscored answer is no label, and a file of which nothing matches is a mistake."""
    in_vain = ~np.isin(table["file"], table["file"][used])
    if (stray := unmatched & ~known(table[LABEL_BATCH]) & (in_vain | (table["text"] != 0))).any():
        row = stray.argmax()
        policy, fields = table.names[table["policy"][row]], table.fields[table["file"][row]]
        cause = (
            f"no `judge_score` (the file has: {fields}), and as a label this row matches no scored answer "
            f"of the policy {policy!r}"
        )
        raise InputError(
            table.place(row), cause, f"{NAME_THE_JUDGE}. A label needs its answer's `policy` and `prompt_id`"
        )
