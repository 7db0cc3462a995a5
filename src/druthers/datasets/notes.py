"""What a user should be told about a build: why it gave nothing, or what to know about what it gave."""

from collections import Counter

import numpy as np

from druthers.datasets.settings import Settings
from druthers.errors import InputError
from druthers.keys import Column, numbered
from druthers.readers.columns import Table
from druthers.readers.options import ReadOptions
from druthers.readers.table import Log
from druthers.records import Location

# Those that come last in cleaning come first: a row dropped for one of them had no other fault.
_REMEDIES = {
    "no_score": (
        "Each answer needs a `score`: name the file that holds the scores too, choose a field with "
        "--score NAME, or score rows of prompt and response with `druthers judge`"
    ),
    "no_assertions": "With no assertion every answer scores 1: add assertions, and run the tests again",
    "no_prompt": (
        "Name the batch's input file too, turn on the recording of message content, "
        "or say where the texts are with --field prompt=NAME --field response=NAME"
    ),
    "no_reply": "These are requests: name the batch's output file too, and a file of scores",
    "unmatched_score": "These are scores: name the log of the answers too",
}
OPENAI_LEAST_ROWS = 10


def nothing_usable(log: Log) -> InputError:
    if not log.drops:
        return InputError(
            log.name, "there are no rows with a prompt or an answer", "Name a log of scored answers"
        )
    reasons = Counter(drop.reason for drop in log.drops)
    reason = next((reason for reason in _REMEDIES if reason in reasons), log.drops[0].reason)
    first = next(drop for drop in log.drops if drop.reason == reason)
    counts = ", ".join(f"{count:,} {each.replace('_', ' ')}" for each, count in reasons.items())
    cause = f"no row is usable ({counts})"
    if reason == "no_score" and log.fields != "nothing":
        cause += f"; the first has: {log.fields}"
    remedy = _REMEDIES.get(reason, "Each row needs a prompt, a finished response and a score")
    return InputError(Location(first.file, first.line, first.record), cause, remedy)


def nothing_to_train_on(log: Log, settings: Settings) -> InputError:
    cause = (
        f"no usable pair (two different answers to one prompt, {settings.min_delta:g} apart under one judge) "
        f"and no answer that scores {settings.min_score:g} of 10"
    )
    return InputError(
        log.name,
        cause,
        "Lower --min-score or --min-delta, or compare attempts at one task with --field group=NAME",
    )


def on_counts(
    counts: dict[str, dict[str, int]], validation: float, format: str, has_groups: bool
) -> list[str]:
    notes = []
    if not counts["train"]["dpo"]:
        kto_count, sft_count = counts["train"]["kto"], counts["train"]["sft"]
        kto = f"`--loss kto` on the labeled rows ({kto_count:,}), or with " if kto_count > sft_count else ""
        note = f"There is no usable pair. Train with {kto}`--loss sft` on the good rows ({sft_count:,})."
        if not has_groups:
            note += " To compare attempts at one task whose prompts differ, give --field group=NAME."
        notes.append(note)
    elif validation and "validation" in counts and not counts["validation"]["dpo"]:
        notes.append("Too few prompts have pairs to hold any out, so validation has none.")
    if format == "openai" and 0 < counts["train"]["sft"] < OPENAI_LEAST_ROWS:
        notes.append(f"OpenAI needs at least {OPENAI_LEAST_ROWS} SFT rows.")
    return notes


def on_reading(context_turn_count: int, thumb_count: int, options: ReadOptions) -> list[str]:
    notes = []
    if context_turn_count:
        note = f"Assistant turns left as context, because no score covers them: {context_turn_count:,}."
        if options.score_scope == "turn":
            note += " If a score is about the whole conversation, give --score-scope episode."
        notes.append(note)
    if thumb_count:
        notes.append(f"Responses scored by a user's thumb, in place of any judge's score: {thumb_count:,}.")
    return notes


def on_cleaning(samples: Table, rows: Column, pairs: Table, settings: Settings) -> list[str]:
    notes = []
    if masked := int(samples["masked"][rows].sum()):
        notes.append(f"Credentials were masked in {masked:,} of the answers or their prompts.")
    scored = ~np.isnan(samples["score"][rows])
    judges = samples["judge"][rows[scored]]
    if (count := len(numbered(judges).first)) > 1:
        notes.append(
            f"The log has {count:,} judges or rubrics. No pair mixes them; the reward dataset holds all."
        )
    per_prompt = np.bincount(numbered(samples["group"][pairs["chosen"]]).number)
    if settings.cap != 1 and (capped := int((per_prompt == settings.cap).sum())):
        notes.append(f"Prompts at the cap of --max-pairs, which keep only their widest gaps: {capped:,}.")
    return notes
