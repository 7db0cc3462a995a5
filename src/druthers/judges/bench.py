"""Running judges: nothing is asked twice, and every failure is counted."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from druthers.cluster import Cluster, Tool
from druthers.errors import InputError
from druthers.judges import panel
from druthers.judges.checker import Checker
from druthers.judges.kinds import Comparer, Judge, Judgement, Pair, Scorer
from druthers.judges.panel import Floats, Votes
from druthers.progress import notice
from druthers.readers.pairwise import Duel
from druthers.readers.sample_rows import JUDGMENT_FIELDS, remove_fields
from druthers.records import Location, Missing, Row, Sample, Usage, as_transcript, digest
from druthers.resuming import Journals, Results


class Bench:
    def __init__(self, judges: Sequence[Judge], journals: Journals, cluster: Cluster | None = None) -> None:
        self.judges, self._journals, self._cluster = judges, journals, cluster
        self.weights: Floats | None = None
        self.failures: Counter[str] = Counter()  # of calls, by cause
        self._working: set[Judge] = set()  # a later round may be one answer, and its failure no outage
        self.compares = any(isinstance(judge, Comparer) for judge in judges)

    @property
    def name(self) -> str:
        names = [judge.name for judge in self.judges]
        if self.weights is not None:
            names = [f"{weight:.3g} × {name}" for weight, name in zip(self.weights, names, strict=True)]
        return " + ".join(names)

    @property
    def usage(self) -> Usage:
        total = Usage()
        for each in filter(None, (judge.usage for judge in self.judges)):
            total.add(each.prompt_tokens, each.completion_tokens, each.calls)
        return total

    def fit(self, labelled: Sequence[Duel], source: str, pairwise: bool) -> None:
        votes = self.votes([duel.samples for duel in labelled], by_score=not pairwise)
        self.weights = panel.learned_weights(votes, np.array([duel.label for duel in labelled], float))
        if not (self.weights > 0).any():
            raise InputError(source, "no judge agrees with these labels", "Check them, or use other judges")

    def judged(self, answers: Sequence[Sample]) -> list[Row]:
        """Each answer's row, with the panel's score and its members' words."""
        results = [self._scores(judge, answers) for judge in self.judges if isinstance(judge, Scorer)]
        scores = np.array(
            [[np.nan if isinstance(r, Missing) else r["score"] for r in each] for each in results]
        )
        rows, name = [], self.name
        combined = panel.combined_scores(scores.T, self.weights).tolist()
        for answer, score, *said in zip(answers, combined, *results, strict=True):
            missing = [each for each in said if isinstance(each, Missing)]
            row = with_score(answer.fields, name, missing[0] if missing else score)
            given = [each for each in said if not isinstance(each, Missing)]
            if feedback := "\n".join(filter(None, (each.get("feedback") for each in given))):
                row["judge_feedback"] = feedback
            if len(said) > 1:
                members = zip(self.judges, said, strict=True)
                row["judge_scores"] = {
                    j.name: None if isinstance(r, Missing) else r["score"] for j, r in members
                }
            elif given and "dimensions" in given[0]:
                row["judge_dimensions"] = given[0]["dimensions"]
            rows.append(row)
        return rows

    def votes(self, pairs: Sequence[Pair], by_score: bool = False) -> Votes:
        """Two answers with one text tie, and no judge that compares is asked about them."""
        leans = np.zeros((len(pairs), len(self.judges), 2))
        for column, judge in enumerate(self.judges):
            if isinstance(judge, Scorer):
                said = self._scores(judge, [answer for pair in pairs for answer in pair])
                lean = (Scorer if by_score else type(judge)).lean
                for row, (a, b) in enumerate(zip(said[::2], said[1::2], strict=True)):
                    failed = isinstance(a, Missing) or isinstance(b, Missing)
                    leans[row, column] = np.nan if failed else lean(judge, a, b)  # type: ignore[arg-type]
            elif isinstance(judge, Comparer):
                differing = [
                    row
                    for row, (a, b) in enumerate(pairs)
                    if as_transcript(a.response) != as_transcript(b.response)
                ]
                shown = [pairs[row][::order] for row in differing for order in (1, -1)]
                seen = [[judge.seen(first), judge.seen(second)] for first, second in shown]
                found = self._run(judge, judge.leans, shown, seen, [first.location for first, _ in shown])
                values = np.array([np.nan if isinstance(each, Missing) else each for each in found])
                leans[differing, column] = values.reshape(-1, 2) * [1, -1]
        ordered = np.array([isinstance(judge, Comparer) for judge in self.judges])
        return Votes([judge.name for judge in self.judges], leans, ordered)

    def check(self, answers: Sequence[Sample]) -> None:
        """Refuse what a later judge cannot take before an earlier one is paid."""
        for judge in self.judges[1:]:
            for answer in answers:
                judge.seen(answer)

    def _scores(self, judge: Scorer, answers: Sequence[Sample]) -> list[Judgement | Missing]:
        seen = list(map(judge.seen, answers))
        return self._run(judge, judge.scores, answers, seen, [answer.location for answer in answers])

    def _run(
        self,
        judge: Judge,
        work: Callable[[Any], Results],
        jobs: Sequence[Any],
        seen: Sequence[object],
        places: Sequence[Location],
    ) -> list[Any]:
        version = digest(judge.version)
        keys = [digest([version, each]) for each in seen]
        journal = self._journals.of(judge.paid)
        if self._cluster:
            tool = Tool(judge.reopen, work.__name__, not (judge.paid or isinstance(judge, Checker)))
            work = self._cluster.spread(tool, _prompt_of, judge.usage)
        found = journal.complete(dict(zip(keys, jobs, strict=True)), work, f"Judging with {judge.name}")
        if missing := [each for each in found.values() if isinstance(each, Missing)]:
            place, first = next(
                (p, found[k]) for p, k in zip(places, keys, strict=True) if found[k] in missing[:1]
            )
            if len(missing) == len(found) and judge not in self._working:
                cause = f"{judge.name} scored no row, from this one on ({first.detail})"
                raise InputError(place, cause, "Repair the judge, or use another")
            self.failures.update(each.cause for each in missing)
            notice(f"{place}: the judge failed ({first.detail}). Failures of {judge.name}: {len(missing):,}.")
        if found:
            self._working.add(judge)
        return [found[key] for key in keys]


def _prompt_of(job: Sample | Pair) -> str:
    sample = job if isinstance(job, Sample) else job[0]
    return digest(sample.prompt or sample.location)


def with_score(row: Row, judge: str, score: float | Missing) -> Row:
    """An earlier judge's score must not show through where this one has none."""
    row = remove_fields(row, JUDGMENT_FIELDS) | {"judge": judge}
    if isinstance(score, Missing):
        return row | {"judge_score": None, "judge_error": score.detail}
    return row | {"judge_score": score}
