"""The commands that lead to a verdict."""

from typing import Annotated

from typer import Argument, Context, Exit, Option

from druthers.cli.app import (
    NOT_SHIPPED,
    Adapter,
    Alpha,
    AnyModel,
    AsJson,
    Baseline,
    ChatTemplate,
    Concurrency,
    Fields,
    Gate,
    Margin,
    OneLook,
    OutFile,
    OutReport,
    Ray,
    Scale,
    Score,
    ScoreScope,
    Seed,
    app,
    call,
)


@app.command(epilog="Example: druthers logprobs log.jsonl --model MODEL --policy tuned --out scored.jsonl")
def logprobs(
    context: Context,
    samples: Annotated[list[str], Argument(help="Samples, or any log.")],
    model: AnyModel,
    out: OutFile,
    policy: Annotated[
        str | None, Option(help="The target policy that the model is. Without it, it wrote the logs.")
    ] = None,
    adapter: Adapter = None,
    temperature: Annotated[float, Option(help="That at which the responses were drawn.")] = 1.0,
    chat_template: ChatTemplate = None,
    field: Fields = None,
    score_scope: ScoreScope = "turn",
    tokenizer: Annotated[
        str | None, Option(help="A served model's folder or Hub id.", show_default="its name")
    ] = None,
    concurrency: Concurrency = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Add each response's log-probability under a model, for IPS and DR."""
    from druthers.cli.printing import show
    from druthers.report.audit_summary import usage_summary

    result = call(context)
    if not as_json:
        scored = f"{result.rows - len(result.missing):,} of {result.rows:,} rows"
        faults = [f"No value for {row.file}, line {row.line}: {row.detail}." for row in result.missing[:5]]
        show([f"Filled in {result.field} for {scored}, and wrote them to {out}", *faults])
        show(usage_summary(result.usage))


@app.command(epilog="Example: druthers label judged.jsonl -n 20")
def label(
    context: Context,
    path: Annotated[list[str], Argument(help="Judged samples or folders of them, or a file of pairs.")],
    n: Annotated[int, Option("-n", help="Prompts, or pairs, in this batch.")] = 20,
    baseline: Baseline = None,
    policy: Annotated[
        list[str] | None, Option(help="A policy to label beside the baseline.", show_default="all")
    ] = None,
    out: Annotated[
        str | None, Option(help="The file of labels.", show_default="beside PATH, where evaluate finds it")
    ] = None,
    export: Annotated[str | None, Option(help="Write the batch to this .csv or .jsonl sheet.")] = None,
    collect: Annotated[str | None, Option(help="Take the labels from this filled-in sheet.")] = None,
    field: Fields = None,
    score: Score = None,
    scale: Scale = None,
    score_scope: ScoreScope = "turn",
    port: Annotated[int, Option(help="The page's port.", show_default="any free one")] = 0,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Label the answers to random prompts, blind, on a local page or in a sheet."""
    from druthers.cli.printing import show, show_verdicts

    result = call(context)
    if as_json:
        return
    if result.exported:
        back = f"Fill in oracle_label, from 0 to 1, then run this again with --collect {export}"
        return show([f"Wrote {result.exported:,} answers to {export}", back])
    show([f"Saved {result.labelled:,} labels to {result.out}"])
    if result.evaluation:
        show_verdicts(result.evaluation)


@app.command(epilog="Example: druthers evaluate judged/ --baseline base --out report.html --gate")
def evaluate(
    context: Context,
    path: Annotated[
        list[str] | None, Argument(help="Judged samples and files of labels, or folders of them.")
    ] = None,
    logged: Annotated[
        list[str] | None, Option(help="One policy's logs with log-probabilities, for IPS or DR.")
    ] = None,
    baseline: Baseline = None,
    by: Annotated[list[str] | None, Option(help="A field to slice by, such as task_type.")] = None,
    field: Fields = None,
    score: Score = None,
    scale: Scale = None,
    score_scope: ScoreScope = "turn",
    alpha: Alpha = 0.05,
    margin: Margin = 0.0,
    one_look: OneLook = False,
    out: OutReport = None,
    gate: Gate = False,
    as_json: AsJson = False,
) -> None:
    """Estimate each policy's quality from judge scores and a few labels, and give the verdict."""
    from druthers.cli.printing import show, show_evaluation

    result = call(context)
    if not as_json:
        show_evaluation(result)
        show([f"Report: {out}"] if out else [])
    raise Exit(NOT_SHIPPED if gate and not result.ships else 0)


@app.command(epilog="Example: druthers compare judged.jsonl --out report.html")
def compare(
    context: Context,
    path: Annotated[
        list[str], Argument(help="Several policies' samples and any labels, or folders of them.")
    ],
    baseline: Baseline = None,
    general: Annotated[
        list[str] | None, Option(help="Their answers to general prompts, for the forgetting check.")
    ] = None,
    allow: Annotated[list[str] | None, Option(help="A check that may fire without holding a policy.")] = None,
    field: Fields = None,
    score: Score = None,
    scale: Scale = None,
    score_scope: ScoreScope = "turn",
    alpha: Alpha = 0.05,
    margin: Margin = 0.0,
    one_look: OneLook = False,
    out: OutReport = None,
    gate: Gate = False,
    as_json: AsJson = False,
) -> None:
    """Put policies side by side, and check them for reward hacking and other failures."""
    from druthers.cli.printing import show, show_study

    result = call(context)
    if not as_json:
        show_study(result)
        show([f"Report: {out}"] if out else [])
    raise Exit(NOT_SHIPPED if gate and not result.ships else 0)
