"""An audit as tables and sentences, for both the terminal and the HTML page."""

from druthers.evaluation.agreement import Audit, Figures
from druthers.records import Usage
from druthers.report.summaries import Summary, Table

COLUMNS = {
    "accuracy": "accuracy",
    "position_bias": "position bias",
    "flip_rate": "flips",
    "length_bias": "length bias",
    "failure_rate": "failures",
}


def audited(audit: Audit) -> dict[str, Figures]:
    """The panels, and then each judge."""
    panels: dict[str, Figures] = {"(panel, fitted)": audit.panel} if audit.panel else {}
    if len(audit.judges) > 1:
        panels |= {"(panel, no labels)": audit.without_labels, "(equal vote)": audit.equal_vote}
    return panels | audit.judges


def audit_summary(audit: Audit) -> Summary:
    weights = audit.panel.weights if audit.panel else {}
    rows = [
        [
            name,
            *(_percent(found, figure) for figure in COLUMNS),
            f"{weights[name]:+.2f}" if name in weights else "",
        ]
        for name, found in audited(audit).items()
    ]
    summary: Summary = [
        f"Labelled pairs: {audit.pairs:,}. Prompts: {audit.prompts:,}. "
        "Figures are in percent, with 95% intervals.",
        Table(["Judge", *COLUMNS.values(), "weight"], rows),
    ]
    if (panel := audit.panel) and panel.gain is not None:
        how = (
            "cross-validated by prompt" if panel.cross_validated else f"fitted on {panel.fitted_on:,} labels"
        )
        summary.append(f"The panel, {how}, gains {_percent(panel, 'gain')} points over {panel.best_member}.")
    return [*summary, *audit.notes, *usage_summary(audit.usage)]


def usage_summary(usage: Usage | None, who: str = "Used") -> Summary:
    if not (usage and usage.calls):
        return []
    tokens = f"{usage.prompt_tokens:,} prompt and {usage.completion_tokens:,} new tokens"
    return [f"{who} {tokens} in {usage.calls:,} calls."]


def _percent(found: Figures, figure: str) -> str:
    if not (interval := found.interval(figure)):
        return ""
    form = "+z" if figure.endswith(("bias", "gain")) else ""
    span = f"{100 * interval.low:{form}.0f} to {100 * interval.high:{form}.0f}"
    return f"{100 * interval.estimate:{form}.1f} ({span})"
