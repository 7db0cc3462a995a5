"""From a table of rows to answers: which policy and prompt each has, and which rows are left out."""

from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from druthers.errors import InputError
from druthers.evaluation.answers import Answers, Floats, Ints, Mask, Slice, known
from druthers.evaluation.columns import LABEL_BATCH, NAME_THE_JUDGE
from druthers.evaluation.footing import LEAST_COMPLETE
from druthers.evaluation.labels import join_labels
from druthers.evaluation.results import Skipped
from druthers.evaluation.table import Table
from druthers.keys import Column, look_up, numbered
from druthers.readers.options import LOGGER, TARGETS

MOST_POLICIES, MOST_SLICES = 100, 100
RARE = 0.05


class Reading(NamedTuple):
    answers: Answers
    rows: Ints  # each answer's row of the table
    skipped: list[Skipped]
    notes: list[str]


def read_answers(table: Table, requires_outcome: bool = True) -> Reading:
    """Without `requires_outcome`, the rows may have neither judge scores nor labels."""
    has_judge = bool(table["judged"].any())
    if has_judge:
        is_unusable = table["unscored"]
    else:
        is_unusable = np.full(len(table["label"]), requires_outcome and not known(table["label"]).any())
        _use_labels_alone(table)
    if is_unusable.any() or not table["judged"].any():
        row = is_unusable.argmax()
        cause = f"no `judge_score` (the row has: {table.unscored_fields or table.fields[table['file'][row]]})"
        raise InputError(table.place(row), cause, NAME_THE_JUDGE)
    _share_ids(table)
    placeholders = _placeholders(table)
    detail = "Rows left out as placeholders, having no prompt where the rest of their file has"
    skipped = table.skipped(placeholders, "placeholder", detail)
    rows = np.flatnonzero(kept := table["judged"] & ~placeholders)
    (policy, first_of_policy), prompt = numbered(table["policy"][rows]), numbered(table["prompt"][rows])
    policies = [table.names[code] for code in table["policy"][rows[first_of_policy]].tolist()]
    targets = _targets(table, kept, skipped)
    policies += [name for name in targets if name not in policies]
    _check_policies(table, policies, kept)
    labels, unmatched = join_labels(table, kept)
    judges = table["judge"][kept & (table["judge"] != 0)]
    answers = Answers(
        policies=policies,
        policy=policy,
        prompt=prompt.number,
        score=table["score"][rows],
        length=table["length"][rows],
        label=labels[rows],
        logged=table["logged"][rows],
        log_ratios={policies.index(name): ratios[rows] for name, ratios in targets.items()},
        slices=[
            each
            for name in table.columns
            if name.startswith("by:")
            for each in _slices(table, name, rows, prompt.number)
        ],
        has_judge=has_judge,
        one_judge=bool((judges == judges[:1]).all()),
        batches=len(np.unique(table[LABEL_BATCH][known(table[LABEL_BATCH])])),
    )
    return Reading(answers, rows, skipped + unmatched, _differing_prompts(table, rows, prompt.number))


def _use_labels_alone(table: Table) -> None:
    """With no judge, every response has one constant score, and a failure of the oracle is a missing one.

    Rows that `label` stored are still labels, and so are the rows of a file without responses beside others.
    """
    is_response = ~known(table[LABEL_BATCH])
    has_text = is_response & (table["text"] != 0)
    files_with_text = np.unique(table["file"][has_text])
    if known(table["label"]).sum() < len(is_response) and len(files_with_text):
        is_response &= np.isin(table["file"], files_with_text)
    table.columns["judged"] = is_response
    table.columns["score"] = np.where(is_response & ~known(table["oracle_error"]), 0.0, np.nan)


def _share_ids(table: Table) -> None:
    """A row with no `prompt_id` takes the one that other rows give to the same text, if they agree."""
    lacking, giving = np.flatnonzero(~table["has_id"]), table["has_id"] & (table["question"] != 0)
    if len(lacking) and giving.any():
        once = np.flatnonzero(giving)[numbered(table["question"][giving], table["prompt"][giving]).first]
        questions, first, ids = np.unique(table["question"][once], return_index=True, return_counts=True)
        found, hit = look_up(questions, table["question"][lacking])
        hit &= ids[found] == 1
        matches = first[found[hit]]
        table["prompt"][lacking[hit]] = table["prompt"][once[matches]]


def _placeholders(table: Table) -> Mask:
    bare: Mask = table["judged"] & (table["question"] == 0)
    if not bare.any():
        return bare
    group = numbered(table["file"], table["policy"], table["judged"]).number
    rare: Mask = (np.bincount(group, bare) < RARE * np.bincount(group))[group]
    return bare & rare & ~known(table["label"])


def _targets(table: Table, kept: Mask, skipped: list[Skipped]) -> dict[str, Floats]:
    """Each target policy's log-ratios. Rows that lack one are added to `skipped`."""
    if not (logged := table["logged"] & kept).any():
        return {}
    logger = table["policy"][first := logged.argmax()]
    if (other := logged & (table["policy"] != logger)).any():
        names = " and ".join(repr(table.names[table["policy"][row]]) for row in (first, other.argmax()))
        remedy = "Give one policy's answers as --logged, and the others' as fresh draws"
        raise InputError(table.place(other.argmax()), f"the logs hold the policies {names}", remedy)
    targets = {key.removeprefix("target:"): table[key] for key in table.columns if key.startswith("target:")}
    targets.pop(table.names[logger], None)
    best = max((known(ratios) for ratios in targets.values()), key=np.count_nonzero, default=~logged)
    if (share := best[logged].mean()) < LEAST_COMPLETE:
        cause = (
            f"only {share:.0%} of the logged rows have both `{LOGGER}` and an entry of `{TARGETS}`, "
            f"and IPS and DR need {LEAST_COMPLETE:.0%}"
        )
        remedy = "Add them with `druthers logprobs`, or use Direct mode: fresh draws, without --logged"
        raise InputError(table.place((logged & ~best).argmax()), cause, remedy)
    for name, ratios in targets.items():
        detail = f"Logged rows without both log-probabilities are not reweighted for {name}"
        skipped += table.skipped(logged & ~known(ratios), "no_logprob", detail)
    return targets


def _check_policies(table: Table, policies: list[str], kept: Mask) -> None:
    if len(policies) > MOST_POLICIES:
        remedy = "Check that `policy` names the model, or name the right field with --field policy=NAME"
        raise InputError(table.files[table["file"][0]], f"there are over {MOST_POLICIES} policies", remedy)
    firsts = {table.names[table["policy"][row]]: row for row in numbered(table["policy"]).first}
    spellings: dict[str, str] = {}
    for name in [*firsts, *policies]:
        # Read as another policy, a respelled name would silently take rows from the real one.
        if (other := spellings.setdefault(normalize("NFKC", name).casefold().strip(" \t."), name)) != name:
            cause = f"the policies {name!r} and {other!r} look like one, spelled two ways"
            remedy = "Spell it one way, or give them clearly different names"
            raise InputError(table.place(firsts.get(name, firsts.get(other, 0))), cause, remedy)
    for name, row in firsts.items():
        own = kept & (table["policy"] == table["policy"][row])
        if own.any() and not known(table["score"][own]).any():
            raise InputError(
                table.place(own.argmax()), f"no `judge_score` of {name} is a number", NAME_THE_JUDGE
            )


def _slices(table: Table, column: str, rows: Ints, prompt: Ints) -> list[Slice]:
    """A row without the field has the value that another row gives its prompt."""
    codes, field = table[column][rows], column.removeprefix("by:")
    codes = np.where(codes == 0, _first_given(codes, prompt), codes)
    if len(distinct := np.unique(codes)) > MOST_SLICES:
        cause = f"`{field}` has {len(distinct):,} values, and at most {MOST_SLICES} are shown"
        raise InputError("--by", cause, "Slice by a field with few values, such as a task type")
    slices = [Slice(field, table.names.get(code, "(none)"), codes == code) for code in distinct.tolist()]
    return sorted(slices, key=lambda each: each.value)


def _differing_prompts(table: Table, rows: Ints, prompt: Ints) -> list[str]:
    """Policies may word a prompt differently on purpose, so this is no error."""
    questions = table["question"][rows]
    if not (differs := (questions != 0) & (questions != _first_given(questions, prompt))).any():
        return []
    count, first = len(np.unique(prompt[differs])), table.place(rows[differs.argmax()])
    return [
        f"The prompt's text differs between rows for {count:,} of the ids (see {first}). "
        "Rows with one id are compared as answers to one prompt."
    ]


def _first_given(codes: Column, prompt: Ints) -> Column:
    given, first = np.flatnonzero(codes)[::-1], np.zeros(prompt.max() + 1, codes.dtype)
    first[prompt[given]] = codes[given]
    return first[prompt]
