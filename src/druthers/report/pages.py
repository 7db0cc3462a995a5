"""Self-contained HTML pages. Everything is escaped, except the charts, which Matplotlib has escaped."""

from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from druthers.datasets.analysis import PairColumns
from druthers.datasets.results import BuildResult, Inspection
from druthers.evaluation.agreement import Audit
from druthers.evaluation.results import Evaluation
from druthers.evaluation.study import Study
from druthers.report import evaluation_summary as told
from druthers.report import study_summary, summaries
from druthers.report.audit_summary import audit_summary, audited
from druthers.report.run_results import RunResult
from druthers.training.results import TrainResult

CHARTED = 20
UNCHARTED = ("cut_off", "unasked_structure", "wrong_answers")  # each is near a twin that is drawn
AUDIT_CHARTS = {
    "accuracy": ("Accuracy", 0.5, "Agreement with the labels. No verdict earns half, as a coin toss would."),
    "position_bias": (
        "Position bias",
        0,
        "To the right, the answer shown first wins more often than it loses.",
    ),
    "length_bias": (
        "Length bias",
        0,
        "To the right, it picks the longer answer more often than the labels do.",
    ),
    "failure_rate": ("Failure rate", None, "Calls that gave no verdict."),
}


def build_page(result: BuildResult) -> str:
    """Without Matplotlib, whose import alone takes longer than a small build."""
    return render("build.html", summary=summaries.build_summary(result))


def inspection_page(result: Inspection, pairs: PairColumns, labels: Mapping[int, str]) -> str:
    from druthers.report import pair_charts as charts

    analysis = result.pairs
    return render(
        "inspection.html",
        result=result,
        summary=summaries.inspection_summary(result),
        gaps=analysis.score_gaps and charts.gaps_chart(pairs, labels, list(analysis.by_source)),
        kept=analysis.kept_by_min_delta and charts.kept_chart(analysis.kept_by_min_delta),
        tasks=charts.counts_chart(summaries.largest(analysis.by_task_type)),
        lengths=charts.lengths_chart(pairs),
        winners=charts.winners_chart(pairs),
        faults=charts.counts_chart({name.replace("_", " "): count for name, count in result.faults.items()}),
    )


def training_page(result: TrainResult) -> str:
    from druthers.report import charts

    curves = charts.training_charts(result.history)
    return render("training.html", training=summaries.training_summary(result), curves=curves)


def evaluation_page(evaluation: Evaluation) -> str:
    return render("evaluation.html", method=told.MODES[evaluation.mode], **_evaluation_parts(evaluation))


def audit_page(audit: Audit) -> str:
    from druthers.report.charts import forest_chart

    rows = list(audited(audit).items())
    charts = [
        (
            forest_chart({name: found.interval(figure) for name, found in rows[:CHARTED]}, title, line, True),
            caption,
        )
        for figure, (title, line, caption) in AUDIT_CHARTS.items()
    ]
    return render(
        "audit.html", audit=audit, summary=audit_summary(audit), charts=charts, hidden=len(rows[CHARTED:])
    )


def study_page(study: Study, run: RunResult | None = None) -> str:
    from druthers.report import charts

    metrics, drawn = study_summary.metrics_of(study), []
    for name, metric in metrics.items():
        if name not in UNCHARTED:
            intervals = {policy: profile.metrics.get(name) for policy, profile in study.policies.items()}
            drawn.append(
                charts.forest_chart(intervals, metric.title, 0.5 if "win_rate" in name else None, width=2.9)
            )
    arms = {
        name: {
            "trials": study_summary.trials_summary(name, arm),
            "data": summaries.build_summary(arm.data),
            "curves": charts.training_charts(arm.training.history, ("Loss", "Margin", "Accuracy")),
            "training": summaries.training_summary(arm.training),
        }
        for name, arm in (run.arms.items() if run else ())
        if arm.data and arm.training
    }
    evaluation = _evaluation_parts(study.evaluation) if study.evaluation else None
    return render(
        "study.html",
        study=study,
        run=run,
        told=study_summary,
        metrics=metrics,
        charts=drawn,
        arms=arms,
        evaluation=evaluation,
    )


def _evaluation_parts(evaluation: Evaluation) -> dict[str, object]:
    from druthers.report import evaluation_charts as charts

    return {
        "comparisons": [(found, told.comparison_sentence(found)) for found in evaluation.comparisons],
        "intervals": charts.intervals_chart(evaluation),
        "policies": told.policies_summary(evaluation),
        "slices": told.slices_summary(evaluation),
        "calibration": charts.calibration_chart(evaluation),
        "coverage": charts.coverage_chart(evaluation),
        "judge": told.judge_summary(evaluation),
        "weights": charts.weights_chart(evaluation),
        "overlap": told.overlap_summary(evaluation),
    }


def render(template: str, **values: object) -> str:
    pages = Environment(
        loader=PackageLoader("druthers.report"), autoescape=select_autoescape(), undefined=StrictUndefined
    )
    return pages.get_template(template).render(values)
