"""Critique and revise: a judge's feedback goes back to the model as the next turn, for several rounds."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from druthers.cluster import Work
from druthers.judges.bench import Bench
from druthers.models.speaking import Ask, Speaker
from druthers.readers.messages import make_response, turns
from druthers.readers.sample_rows import JUDGMENT_FIELDS, remove_fields
from druthers.records import Message, Missing, Row, Sample, as_messages, as_transcript, digest
from druthers.resuming import Journal

REQUEST = "Write an improved answer to my request. Give only the answer."
OF_A_ROUND = ("response", "finish_reason", *JUDGMENT_FIELDS)


class Draft(NamedTuple):
    source: Sample  # whose prompt the run answers
    row: Row
    ask: Ask  # that its response answers

    def to_sample(self) -> Sample:
        response = make_response(turns(self.row["response"], "assistant"))
        return replace(self.source, response=response, fields=self.row)


class Writer:
    """A model whose replies are saved as they arrive."""

    def __init__(self, model: Speaker, journal: Journal) -> None:
        self._model, self._journal, self.failures = model, journal, Counter[str]()
        self.work: Work = model.replies

    def replies(self, asks: Sequence[Ask], title: str) -> list[Row | Missing]:
        version = digest(self._model.version)
        keys = [digest([version, ask._replace(temperature=float(ask.temperature))]) for ask in asks]
        found = self._journal.complete(dict(zip(keys, asks, strict=True)), self.work, title)
        self.failures.update(reply.cause for reply in found.values() if isinstance(reply, Missing))
        return [found[key] for key in keys]


def revised(drafts: Sequence[Draft], writer: Writer, bench: Bench, rounds: int) -> list[Row]:
    """Each run's last answer, judged, with earlier ones as `drafts`. A full or missing score ends a run."""
    runs, going = list(drafts), list(range(len(drafts)))
    for number in range(1, rounds + 2):
        judged = bench.judged([runs[n].to_sample() for n in going])
        for n, row in zip(going, judged, strict=True):
            runs[n] = runs[n]._replace(row=row)
        going = [n for n in going if runs[n].row["judge_score"] not in (None, 1) and number <= rounds]
        if not going:
            break
        asks = [_next_ask(runs[n]) for n in going]
        replies = dict(zip(going, writer.replies(asks, f"Revising, round {number}"), strict=True))
        for ask, (n, reply) in zip(asks, replies.items(), strict=True):
            if not isinstance(reply, Missing):
                row = runs[n].row
                draft = {name: row[name] for name in OF_A_ROUND if name in row}
                earlier = [*row.get("drafts", ()), draft | {"feedback": as_messages(ask.prompt)[-1].content}]
                runs[n] = Draft(
                    runs[n].source, remove_fields(row, OF_A_ROUND) | reply | {"drafts": earlier}, ask
                )
        going = [n for n in going if not isinstance(replies[n], Missing)]
    return [run.row for run in runs]


def _next_ask(draft: Draft) -> Ask:
    feedback = "\n\n".join(filter(None, (draft.row.get("judge_feedback"), REQUEST)))
    messages = Message("assistant", as_transcript(draft.to_sample().response)), Message("user", feedback)
    return draft.ask._replace(prompt=(*as_messages(draft.ask.prompt), *messages), seed=draft.ask.seed + 1)
