"""Joining rows that refer to each other by id: replies to requests, and scores and corrections to answers."""

from collections import defaultdict
from functools import cache
from itertools import product
from pathlib import PurePath

import numpy as np

from druthers.errors import InputError
from druthers.keys import Column
from druthers.readers.columns import BLANK, PROMPT_FIELDS, SCORE, hash_group, joined
from druthers.readers.score_values import read_score
from druthers.readers.table import Log
from druthers.readers.values import plain_name
from druthers.records import DroppedRow

DEEPEST_TRACE = 200


def join_spans(log: Log, score_names: tuple[str, ...]) -> tuple[Column, SpanIndex]:
    """Complete the log in place. Returns which rows are samples, and not requests or parts of another."""
    samples, spans = log.located.samples, SpanIndex(log)
    is_sample = np.ones(len(samples), bool)
    if not (log.links or log.side_scores):
        return is_sample, spans
    answered = spans.give_replies_their_prompts()
    for row in log.links:
        is_sample[row] = spans.stands_alone(row) and row not in answered
    scored = _join_scores(log, spans, score_names)
    unmatched = []
    for row, link in log.links.items():
        if link.kind == "correction":
            original = spans.answer_for(link.ids, log.located.files[samples["file"][row]])
            if original is None:
                is_sample[row] = False
                unmatched.append(row)
            else:
                samples["run"][row] = samples["run"][original]
                scored.append(original)
    log.drops += log.located.drops(np.array(unmatched, int), "unmatched_score")
    is_sample[scored] = True
    is_sample[spans.find_merged_calls(is_sample)] = False
    is_sample[scored] = True
    spans.inherit_groups()
    return is_sample, spans


def _join_scores(log: Log, spans: SpanIndex, score_names: tuple[str, ...]) -> list[int]:
    """A score's own record replaces any value of that name on the answer's row."""
    names = {plain_name(name): name for name in score_names}
    matched = []
    for place, score in log.side_scores:
        name = names.get(plain_name(score.name), score.name)
        if (row := spans.answer_for(score.targets, place.file)) is None:
            detail = f"no answer has the id {' or '.join(score.targets):.200}"
            log.drops.append(
                DroppedRow(place.file, place.line, "unmatched_score", place.record, detail=detail)
            )
        else:
            matched.append((row, name, score))
    in_full = {(row, name) for row, name, score in matched if not score.summary}
    rows = [
        (row, log.metrics[name, score.judge, None], *read_score(score.value))
        for row, name, score in matched
        if not (score.summary and (row, name) in in_full)
    ]
    name_of = {code: name for (name, _, _), code in log.metrics.items()}
    on_the_row = zip(
        log.scores["sample"].tolist(), map(name_of.get, log.scores["metric"].tolist()), strict=True
    )
    kept = np.fromiter((key not in in_full for key in on_the_row), bool) if in_full else slice(None)
    log.scores = joined([log.scores[kept], np.array(rows, SCORE)])
    return [row for row, _, _ in matched]


class SpanIndex:
    """The linked rows, by id and by what lies beneath them."""

    def __init__(self, log: Log) -> None:
        self._log, self._links, self._samples = log, log.links, log.located.samples
        if not self._links:
            self._samples = self._samples[:0]  # nothing will be looked up
        self._answers, self._drop_reasons = (
            self._samples["answer"].tolist(),
            self._samples["drop_reason"].tolist(),
        )
        self._has_answer = (self._samples["answer_form"] != BLANK).tolist()
        self._holders: dict[str, list[int]] = defaultdict(list)
        self._requests: dict[str, list[int]] = defaultdict(list)
        self._calls_under: dict[str, list[int]] = defaultdict(list)
        for row, link in self._links.items():
            if link.kind != "correction":
                for name in link.ids:
                    (self._requests if link.kind == "request" else self._holders)[name].append(row)
        for row, link in self._links.items():
            if link.kind == "call" and link.parents:
                for ancestor in self._ancestors(row):
                    self._calls_under[ancestor].append(row)

    def give_replies_their_prompts(self) -> set[int]:
        """Returns the requests that were answered."""
        replies, requests, answered = [], [], set()
        prompts, files = self._samples["prompt"].tolist(), self._samples["file"].tolist()
        for row, link in self._links.items():
            if link.kind == "reply" and (found := self._requests.get(link.parents[0])):
                found = self._only(found, prompts, link.parents[0], self._log.located.files[files[row]])
                replies.append(row)
                requests.append(found[0])
                answered.update(found)
        for name in PROMPT_FIELDS:
            self._samples[name][replies] = self._samples[name][requests]
        self._samples["masked"][replies] |= self._samples["masked"][requests]
        return answered

    def stands_alone(self, row: int) -> bool:
        """Whether the row is a run even with no score on it. A span around other calls is not."""
        link = self._links[row]
        if link.kind == "step" or (link.kind == "wrapper" and set(link.parents) - set(link.ids)):
            return False
        return link.kind == "correction" or not any(name in self._calls_under for name in link.ids)

    def answer_for(self, targets: tuple[str, ...], file: str) -> int | None:
        """The row that a score on the first known of `targets` is about."""
        target = next((name for name in targets if name in self._holders or name in self._calls_under), None)
        if target is None:
            return None
        holders = [row for row in self._holders.get(target, ()) if self._links[row].kind != "step"]
        speaking = [row for row in holders if self._has_answer[row]]
        if not speaking and target not in self._calls_under:
            return holders[0] if holders else None
        speaking = self._only(speaking, self._answers, target, file) if speaking else []
        below = self._calls_under.get(target, [])
        if not below and len(speaking) == 1:
            return speaking[0]
        # Of the rows that end in the span's output, the longest has lost the least of the conversation.
        final_turn = self._get_final_turn(speaking[0]) if speaking else None
        same = speaking + [row for row in below if self._get_final_turn(row) == final_turn]
        whole = [row for row in same if self._samples["prompt_form"][row] != BLANK]
        if whole:
            best = max(whole, key=self._get_text_size)
        else:
            best = max(below or speaking, key=lambda row: self._links[row].time)
        # A span that failed, or whose answer was cut off, spoils the answer wherever else it was logged.
        self._samples["drop_reason"][best] = max(
            self._drop_reasons[row] for row in [best, *same, *(speaking or holders)]
        )
        return best

    def find_merged_calls(self, is_sample: Column) -> list[int]:
        """The calls whose output is a turn of another sample's response in the same trace."""
        merged_turns = set[tuple[str, int]]()
        for row, link in self._links.items():
            turn_keys = link.turn_keys if link.kind == "wrapper" else link.turn_keys[:-1]
            if turn_keys and is_sample[row]:
                merged_turns.update(product(self._ancestors(row).union(link.ids), turn_keys))
        if not merged_turns:
            return []
        calls = [row for row, link in self._links.items() if link.kind == "call" and link.turn_keys]
        return [
            row
            for row in calls
            if any((name, self._links[row].turn_keys[-1]) in merged_turns for name in self._ancestors(row))
        ]

    def inherit_groups(self) -> None:
        """An application names the task on a trace's root, and not on each call."""
        if any(link.group for link in self._links.values()):
            for row, link in self._links.items():
                groups = (self._links[other].group for other in self.list_enclosing_rows(row))
                if group := link.group or next(filter(None, groups), ""):
                    self._samples["group"][row] = hash_group(group)

    def list_enclosing_rows(self, row: int) -> list[int]:
        """The spans above a row, and a reply's request."""
        link = self._links.get(row)
        if link is None:
            return []
        if link.kind == "reply":
            return self._requests.get(link.parents[0], [])
        return sorted(other for name in self._ancestors(row) for other in self._holders.get(name, ()))

    def _get_final_turn(self, row: int) -> int:
        turn_keys = self._links[row].turn_keys
        return turn_keys[-1] if turn_keys else int(self._answers[row])

    def _get_text_size(self, row: int) -> int:
        return int(self._samples["prompt_text"][row][1] + self._samples["answer_text"][row][1])

    def _ancestors(self, row: int) -> set[str]:
        found: set[str] = set()
        parents, own = set(self._links[row].parents), self._links[row].ids
        for _ in range(DEEPEST_TRACE):
            if not (parents := parents.difference(found, own)):
                break
            found |= parents
            parents = {
                p
                for name in parents
                for held in self._holders.get(name, ())
                for p in self._links[held].parents
            }
        return found

    def _only(self, rows: list[int], contents: list[int], name: str, file: str) -> list[int]:
        """Ids such as `request-1` recur from batch to batch, so one in the same folder comes first."""
        if len(rows) == 1 or len({contents[row] for row in rows}) == 1:
            return rows
        place = self._log.located.place
        near = [row for row in rows if _folder(place(row).file) == _folder(file)] or rows
        if (other := next((row for row in near if contents[row] != contents[near[0]]), None)) is not None:
            cause = f"the id {name:.80} is also that of a different row, at {place(near[0])}"
            remedy = (
                "Put each batch's files in a folder of their own, or name a unique id with --field id=NAME"
            )
            raise InputError(place(other), cause, remedy)
        return near


@cache
def _folder(file: str) -> PurePath:
    return PurePath(file).parent
