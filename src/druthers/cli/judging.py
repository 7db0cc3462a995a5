"""The commands that make samples and judge them."""

from typing import Annotated, Any

from typer import Argument, Context, Option

from druthers.cli.app import (
    Adapter,
    AnyModel,
    AsJson,
    ChatTemplate,
    Concurrency,
    Fields,
    OutFile,
    OutReport,
    Ray,
    ScoreScope,
    Seed,
    app,
    call,
)

KINDS = "path.py:function, regex:PATTERN, schema:FILE, exact:FIELD, tool_call:FIELD, a model, or NAME@URL."
Rubric = Annotated[str | None, Option(help="A text file of principles, for a language model to judge by.")]
ReplyTokens = Annotated[int | None, Option(help="Where a judge's reply is cut off.", show_default="1024")]


@app.command(epilog="Example: druthers sample prompts.jsonl --model MODEL -n 4 --out samples.jsonl")
def sample(
    context: Context,
    prompts: Annotated[list[str], Argument(help="Rows with a prompt, or any log.")],
    model: AnyModel,
    out: OutFile,
    n: Annotated[int, Option("-n", help="Responses per prompt.")] = 1,
    adapter: Adapter = None,
    policy: Annotated[
        str | None, Option(help="Its name in the output.", show_default="base, tuned or revised")
    ] = None,
    max_new_tokens: Annotated[int, Option(help="Where a response is cut off.")] = 256,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0,
    tools: Annotated[
        str | None, Option(help="A Python file whose functions run as the model's tools.")
    ] = None,
    max_turns: Annotated[
        int | None, Option(help="The most assistant turns in an episode.", show_default="10")
    ] = None,
    chat_template: ChatTemplate = None,
    field: Fields = None,
    score_scope: ScoreScope = "turn",
    revise: Annotated[int, Option(help="Rounds in which --judge critiques and the model revises.")] = 0,
    judge: Annotated[list[str] | None, Option(help=f"The critic: {KINDS}")] = None,
    rubric: Rubric = None,
    batch_size: Annotated[
        int | None, Option(help="Responses that a local model writes at once.", show_default="64")
    ] = None,
    concurrency: Concurrency = None,
    seed: Seed = 0,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Generate responses from a local or a served model."""
    from druthers.cli.printing import show
    from druthers.report.audit_summary import usage_summary

    result = call(context)
    if as_json:
        return
    limits = "--max-new-tokens or --max-turns" if tools else "--max-new-tokens"
    revisions = f", after {result.revisions:,} revisions" * bool(revise)
    show(
        [
            f"Wrote {result.samples:,} samples of {result.policy}, "
            f"on {result.prompts:,} prompts{revisions}, to {out}",
            *([f"Tool calls: {result.tool_calls:,}."] if result.tool_calls else []),
            *[f"{limits} cut off {result.truncated:,} of them, which build will leave out."]
            * bool(result.truncated),
            *_counted("Failed calls", result.failed_calls),
            *usage_summary(result.usage),
            *usage_summary(result.judge_usage, "The judge used"),
        ]
    )


@app.command(epilog="Example: druthers judge samples.jsonl --judge checks.py:is_valid --out judged.jsonl")
def judge(
    context: Context,
    samples: Annotated[list[str], Argument(help="Samples, or any log.")],
    judge: Annotated[list[str], Option(help=f"{KINDS} Several make a panel.")],
    out: OutFile,
    oracle: Annotated[
        bool, Option("--oracle", help="The judge is the ground truth: write oracle_label.")
    ] = False,
    field: Fields = None,
    score_scope: ScoreScope = "turn",
    rubric: Rubric = None,
    pairwise: Annotated[
        bool, Option("--pairwise", help="Rank each prompt's answers, by comparing them in both orders.")
    ] = False,
    baseline: Annotated[
        str | None, Option(help="Score each answer by whether it beats this policy's.")
    ] = None,
    pairs: Annotated[str | None, Option(help="Also write the pairs and their verdicts to this file.")] = None,
    fit: Annotated[str | None, Option(help="Labelled pairs, from which a panel learns its weights.")] = None,
    max_new_tokens: ReplyTokens = None,
    concurrency: Concurrency = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Score samples with checkers, language models, reward models or PairRM."""
    from druthers.cli.printing import show
    from druthers.report.audit_summary import usage_summary

    result = call(context)
    if as_json:
        return
    scored = f"{result.samples - result.failures:,} of {result.samples:,} samples"
    show(
        [
            f"Scored {scored}, with a mean of {result.mean_score:.3f}, and wrote them to {out}",
            *[f"The panel is {result.judge}"] * bool(result.weights),
            *_counted("Pairs", result.pairs),
            *_counted("Failed calls", result.failed_calls),
            *usage_summary(result.usage),
            *result.notes,
        ]
    )


@app.command(epilog="Example: druthers audit labelled_pairs.jsonl --judge NAME@URL --out audit.html")
def audit(
    context: Context,
    pairs: Annotated[list[str], Argument(help="Rows of prompt, a, b and label, with any recorded verdicts.")],
    fit: Annotated[
        str | None, Option(help="Labelled pairs to fit the panel on.", show_default="cross-validation")
    ] = None,
    judge: Annotated[
        list[str] | None,
        Option(help="A judge to ask, or a pattern for recorded ones.", show_default="all that are recorded"),
    ] = None,
    rubric: Rubric = None,
    max_new_tokens: ReplyTokens = None,
    concurrency: Concurrency = None,
    out: OutReport = None,
    as_json: AsJson = False,
) -> None:
    """Measure judges' accuracy and biases against labels, and say which to use."""
    from druthers.cli.printing import show
    from druthers.report.audit_summary import audit_summary

    result = call(context)
    if not as_json:
        show([*audit_summary(result), *[f"Report: {out}"] * bool(out), result.reason])


def _counted(title: str, counts: dict[str, int]) -> list[Any]:
    listed = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in counts.items())
    return [f"{title}: {listed}."] if counts else []
