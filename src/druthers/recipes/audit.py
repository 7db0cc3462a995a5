"""`druthers audit`: judges against labels, and which judge or panel to use."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
import numpy as np

from druthers.errors import InputError, require
from druthers.evaluation.agreement import Audit, Figures, Labelled, PanelFigures, figures, judge_figures
from druthers.evaluation.answers import Floats, Mask
from druthers.evaluation.estimators import FEWEST_LABELS
from druthers.files import OutputFile, PathLike
from druthers.judges import panel
from druthers.judges.bench import Bench
from druthers.judges.naming import Judges, Named, Options, listed, opened
from druthers.judges.panel import Votes
from druthers.judges.recorded import recorded_judges, recorded_votes
from druthers.readers.pairwise import Duel, labelled, read_duels
from druthers.readers.source import Rows, Source
from druthers.records import Usage, digest
from druthers.resuming import Journals

FOLDS = 10


def audit(
    pairs: Source,
    *,
    fit: Source | None = None,
    judge: Judges | None = None,
    rubric: PathLike | None = None,
    max_new_tokens: int | None = None,
    concurrency: int | None = None,
    out: PathLike | None = None,
) -> Audit:
    """Audit the judges whose verdicts the rows record, or those that `judge` names or matches."""
    source, fitting = Rows(pairs), Rows(() if fit is None else fit)
    output = None if out is None else OutputFile(out, source.files + fitting.files)
    duels = labelled(given := read_duels(source), source.name, FEWEST_LABELS)
    lessons = [] if fit is None else labelled(read_duels(fitting), fitting.name, panel.FEWEST_LABELS)
    recorded, live = _choose(recorded_judges(duels), listed(judge), source.name)
    if lessons and recorded and not set(recorded) & set(recorded_judges(lessons)):
        raise InputError(fitting.name, "it has no verdicts of these judges", "Give rows that record them")
    require(bool(live) or rubric is None, "--rubric", rubric, "it only with a --judge to ask")
    votes, usage = recorded_votes(duels + lessons, recorded), Usage()
    if live:
        journals = Journals(out or Path(source.files[0].name if source.files else "audit"))
        with opened(live, Options(rubric, True, max_new_tokens, concurrency)) as judges:
            bench, everything = Bench(judges, journals), [duel.samples for duel in duels + lessons]
            bench.check([answer for pair in everything for answer in pair])
            votes, usage = votes.beside(bench.votes(everything)), bench.usage
        journals.finished()
    result = _audited(duels, lessons, votes, len(recorded), usage)
    if skipped := len(given) - len(duels):
        result.notes.append(f"Left out: {skipped:,} pairs with a tie or no label.")
    if any(duel.row.get("picked") for duel in duels):
        result.notes.append(
            "These pairs were picked because judges disagree on them, so they are harder than most."
        )
    if output is not None and out is not None:
        from druthers.report.pages import audit_page

        result.report = os.fspath(out)
        with output.staged() as scratch:
            scratch.write_text(audit_page(result), encoding="utf-8")
    return result


def _choose(recorded: list[str], named: list[Named], source: str) -> tuple[list[str], list[Named]]:
    """The recorded judges that the names match, and the names that are judges to ask."""
    if not (recorded or named):
        raise InputError(source, "no row has `verdicts`", "Name a judge to ask with --judge")
    chosen, live = [] if named else recorded, list[Named]()
    for name in named:
        matches = [r for r in recorded if isinstance(name, str) and (r == name or fnmatchcase(r, name))]
        if not matches and isinstance(name, str) and "*" in name and ":" not in name:
            raise InputError(
                "--judge", f"{name} matches no recorded judge", f"Choose among {', '.join(recorded):.300}"
            )
        chosen, live = chosen + matches, live + [name] * (not matches)
    return list(dict.fromkeys(chosen)), live


def _audited(duels: list[Duel], lessons: list[Duel], both: Votes, recorded: int, usage: Usage) -> Audit:
    audited = np.arange(len(duels) + len(lessons)) < len(duels)
    votes, prompts = (
        both.of(audited),
        np.unique([digest(duel.prompt) for duel in duels], return_inverse=True)[1],
    )
    truth = Labelled(_sides(duels), np.sign([len(duel.a) - len(duel.b) for duel in duels]) * 1.0, prompts)
    judges = {}
    for n, name in enumerate(votes.judges):
        asked = np.array([n >= recorded or name in duel.verdicts for duel in duels])
        judges[name] = judge_figures(truth, votes.leans[:, n], asked, bool(votes.ordered[n]))
    notes, fitted = [], None
    if lessons:
        weights, taught = (
            panel.learned_weights(both.of(~audited), _sides(lessons)),
            {each.id for each in lessons},
        )
        if (seen := np.array([duel.id in taught for duel in duels])).any():
            notes.append(f"The panel is not scored on the {seen.sum():,} pairs that it was fitted on.")
        verdicts = np.where(seen, np.nan, panel.verdicts(votes, weights))
        fitted = _panel(truth, votes, verdicts, weights, len(lessons), cross_validated=False)
    elif len(judges) > 1 and prompts.max() >= 2 * panel.FEWEST_LABELS:
        weights = panel.learned_weights(votes, truth.side)
        fitted = _panel(
            truth, votes, _cross_validated(truth, votes), weights, len(duels), cross_validated=True
        )
    use, reason = _advice(judges, fitted, _best(truth, votes, np.ones(len(duels), bool)))
    return Audit(
        pairs=len(duels),
        prompts=int(prompts.max()) + 1,
        judges=dict(sorted(judges.items(), key=lambda item: -(item[1].accuracy or 0))),
        equal_vote=figures(
            truth, panel.verdicts(votes._replace(leans=np.sign(votes.leans)), np.ones(len(judges)))
        ),
        without_labels=figures(truth, panel.verdicts(votes, None)),
        panel=fitted,
        use=use,
        reason=reason,
        usage=usage,
        notes=notes,
    )


def _cross_validated(truth: Labelled, votes: Votes) -> Floats:
    verdicts = np.zeros(len(truth.side))
    for held in (truth.prompt % FOLDS == fold for fold in range(FOLDS)):
        verdicts[held] = panel.verdicts(
            votes.of(held), panel.learned_weights(votes.of(~held), truth.side[~held])
        )
    return verdicts


def _panel(
    truth: Labelled, votes: Votes, verdicts: Floats, weights: Floats, labels: int, cross_validated: bool
) -> PanelFigures:
    """Its best member is picked with hindsight, which is hard on the panel."""
    found, best = figures(truth, verdicts), _best(truth, votes, ~np.isnan(verdicts))
    gain = truth.difference(
        truth.credit(verdicts) - truth.credit(panel.sign(votes.means[:, votes.judges.index(best)]))
    )
    found.intervals |= {"gain": (gain.low, gain.high)} if gain else {}
    return PanelFigures(
        **msgspec.structs.asdict(found),
        weights=dict(zip(votes.judges, weights.tolist(), strict=True)),
        fitted_on=labels,
        cross_validated=cross_validated,
        best_member=best,
        gain=gain.estimate if gain else None,
    )


def _best(truth: Labelled, votes: Votes, among: Mask) -> str:
    return votes.judges[int(((truth.side * among) @ panel.sign(votes.means)).argmax())]


def _advice(judges: dict[str, Figures], fitted: PanelFigures | None, best: str) -> tuple[str | None, str]:
    def beats_chance(found: Figures) -> bool:
        return found.intervals.get("accuracy", (0, 1))[0] > 0.5

    gain = fitted and fitted.interval("gain")
    if fitted and gain and gain.low > 0 and beats_chance(fitted):
        return (
            "panel",
            f"Use the panel, with `judge --fit`: it is right more often than {fitted.best_member} alone.",
        )
    if not beats_chance(judges[best]):
        return None, "No judge is shown to beat a coin toss. Label more pairs, or try other judges."
    rival = " The panel costs more, and is not shown to be better." if fitted else ""
    return best, f"Use {best}, which agrees with the labels most often.{rival}"


def _sides(duels: list[Duel]) -> Floats:
    return np.array([duel.label for duel in duels], float)
