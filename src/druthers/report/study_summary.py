"""A comparison of policies, and the run behind it, as tables and sentences."""

from collections import Counter, defaultdict
from itertools import chain

from druthers.evaluation.behaviour import BY_JUDGE, METRICS, Metric
from druthers.evaluation.checks import CHECKS
from druthers.evaluation.pass_rates import PASS_PREFIX
from druthers.evaluation.profiles import WIN_RATES
from druthers.evaluation.results import Interval
from druthers.evaluation.study import Ruling, Study
from druthers.report.evaluation_summary import comparison_sentence, percent
from druthers.report.run_results import ArmResult, RunResult
from druthers.report.summaries import Summary, Table

TRAINING_FIGURES = {
    "steps": ("Steps", ","),
    "steps_to_converge": ("Steps to converge", ","),
    "final_validation_loss": ("Final validation loss", ".3f"),
    "best_validation_loss": ("Best validation loss", ".3f"),
    "seconds": ("Seconds", ",.0f"),
    "tokens_per_second": ("Tokens a second", ",.0f"),
    "peak_megabytes": ("Peak memory, MB", ",.0f"),
    "trainable_parameters": ("Trained parameters", ","),
    "adapter_megabytes": ("Adapter size, MB", ".1f"),
}


def metrics_of(study: Study) -> dict[str, Metric]:
    """Those that some policy has."""
    profiles = study.policies.values()
    names = dict.fromkeys(name for each in profiles for name in each.metrics)
    return {name: described(name) for name in names if any(each.metrics.get(name) for each in profiles)}


def described(name: str) -> Metric:
    if name.startswith(PASS_PREFIX):
        attempts = name.removeprefix(PASS_PREFIX)
        return Metric(
            name, f"The probability that all of {attempts} attempts at one task pass, by the labels."
        )
    judge = name.removeprefix(BY_JUDGE)
    return (METRICS | WIN_RATES).get(name) or Metric(
        f"Judge “{judge}”", "Its mean score. An arm's judge has the arm's name."
    )


def rulings(study: Study) -> list[tuple[Ruling, str]]:
    told = {
        each.policy: comparison_sentence(each)
        for each in (study.evaluation.comparisons if study.evaluation else ())
    }
    return [
        (each, told.get(each.policy, f"{each.policy} against {study.baseline}.")) for each in study.verdicts
    ]


def head_to_head(study: Study) -> list[str]:
    endings = {"hold": "The second is the better.", "ship": "The first is the better."}
    return [
        f"{comparison_sentence(each)} {endings.get(each.verdict, 'Labels do not show which is better.')}"
        for each in study.head_to_head
    ]


def metrics_summary(study: Study) -> Summary:
    rows = [
        [metric.title, *(_figure(each.metrics.get(name)) for each in study.policies.values())]
        for name, metric in metrics_of(study).items()
    ]
    lacking: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for policy, profile in study.policies.items():
        for name, why in profile.unavailable.items():
            lacking[why][described(name).title].append(policy)
    notes, mentions = [], Counter([*(row[0] for row in rows), *chain(*lacking.values())])
    for why, metrics in lacking.items():
        titles = (
            title + f" of {', '.join(policies)}" * (mentions[title] > 1)
            for title, policies in metrics.items()
        )
        notes.append(f"{' and '.join(titles)} {why.removeprefix('it ').replace('`', '')}.")
    return [Table([f"With {percent(study.confidence)} intervals", *study.policies], rows), *notes]


def training_summary(study: Study) -> Summary:
    trained = {name: profile.training for name, profile in study.policies.items() if profile.training}
    rows = [
        [
            title,
            *(
                "" if (value := getattr(each, name)) is None else f"{value:{form}}"
                for each in trained.values()
            ),
        ]
        for name, (title, form) in TRAINING_FIGURES.items()
    ]
    return [Table(["Last training stage", *trained], rows)] if trained else []


def checks_summary(study: Study) -> Summary:
    status = {
        (each.name, each.policy): each.status.replace("_", " ").replace("fired", "FIRED")
        for each in study.checks
    }
    policies = [each.policy for each in study.verdicts]
    rows = [[title_of(name), *(status[name, policy] for policy in policies)] for name in CHECKS]
    return [Table(["Check", *policies], rows)]


def remedies(study: Study) -> list[str]:
    return list(
        dict.fromkeys(
            f"{title_of(each.name)}: {each.remedy}" for each in study.checks if each.status == "fired"
        )
    )


def title_of(name: str) -> str:
    return name.replace("_", " ").capitalize()


def trials_summary(name: str, arm: ArmResult) -> Summary:
    rows = [
        [
            ", ".join(
                [f"round {each.round}", *(f"{option} {value}" for option, value in each.settings.items())]
            ),
            f"{each.validation_score or 0:.3f}",
            "kept" * each.kept,
        ]
        for each in arm.trials
    ]
    return [Table([f"Tried for {name}", "validation score", ""], rows)] if len(rows) > 1 else []


def plan_summary(result: RunResult) -> Summary:
    rows = [
        [s.title, "done" if s.reused else "to do", f"{s.judge_calls:,}" * bool(s.judge_calls)]
        for s in result.stages
    ]
    return [
        Table(["Stage", "", "judge calls"], rows),
        prompts_sentence(result),
        f"At most {result.judge_calls:,} judge calls are still to make. Nothing was run or written.",
    ]


def prompts_sentence(result: RunResult) -> str:
    counts = ", ".join(f"{count:,} {use}" for use, count in result.prompts.items() if count)
    return f"Prompts: {counts}. Nothing is trained or chosen on the test prompts."


def _figure(interval: Interval | None) -> str:
    if interval is None:
        return ""
    form = "z,.1f" if abs(interval.estimate) > 1.5 else "z.2f"
    return f"{interval.estimate:{form}} ({interval.low:{form}} to {interval.high:{form}})"
