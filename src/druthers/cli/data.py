"""The commands that make datasets and samples."""

from typing import Annotated

from typer import Argument, Context, Option

from druthers.cli.app import (
    AsJson,
    Fields,
    OutFolder,
    Ray,
    Scale,
    Score,
    ScoreScope,
    Seed,
    app,
    call,
)


@app.command(epilog="Example: druthers build runs.jsonl --out data")
def build(
    context: Context,
    logs: Annotated[list[str], Argument(help="Logs, tables and files of scores, or folders of them.")],
    out: OutFolder,
    field: Fields = None,
    score: Score = None,
    scale: Scale = None,
    score_scope: ScoreScope = "turn",
    min_score: Annotated[
        float, Option(help="The least score, out of 10, for an SFT row or a desirable KTO row.")
    ] = 8.0,
    min_delta: Annotated[float, Option(help="The least score gap, out of 10, for a pair.")] = 0.5,
    pairing: Annotated[str, Option(help="all, best-worst or length-balanced.")] = "all",
    max_pairs: Annotated[int | None, Option(help="The most pairs per prompt.", show_default="16")] = None,
    best_of_n: Annotated[
        bool, Option("--best-of-n", help="Keep only each prompt's best answer for SFT.")
    ] = False,
    group_by: Annotated[str, Option(help="exact, or meaning to pair answers to paraphrases.")] = "exact",
    similarity: Annotated[
        float | None, Option(help="The least cosine for paraphrases.", show_default="0.9")
    ] = None,
    embedder: Annotated[
        str | None, Option(help="The model that finds paraphrases.", show_default="all-MiniLM-L6-v2")
    ] = None,
    validation: Annotated[
        float | None, Option(help="The share of prompts held out.", show_default="0.1")
    ] = None,
    format: Annotated[
        str | None, Option(help="standard, conversational, trl, openai, llama-factory or axolotl.")
    ] = None,
    parquet: Annotated[bool, Option("--parquet", help="Write Parquet in place of JSONL.")] = False,
    no_clean: Annotated[bool, Option("--no-clean", help="The bare rules: no cleaning and no split.")] = False,
    seed: Seed = 0,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Make SFT, DPO, KTO, reward and trajectory datasets from scored logs."""
    from druthers.cli.printing import show
    from druthers.report.summaries import build_summary

    result = call(context)
    if not as_json:
        show(
            [
                *build_summary(result),
                f"Wrote the datasets, their card, dropped.jsonl and report.html to {out}",
            ]
        )


@app.command(epilog="Example: druthers inspect train.jsonl test.jsonl")
def inspect(
    context: Context,
    path: Annotated[list[str], Argument(help="A built folder, or files of prompt, chosen and rejected.")],
    out: Annotated[str, Option(help="The HTML report to write.")] = "inspection.html",
    as_json: AsJson = False,
) -> None:
    """Analyse preference pairs, and say what to fix before training."""
    from druthers.cli.printing import show_inspection

    result = call(context)
    if not as_json:
        show_inspection(result)


@app.command(epilog="Example: druthers push data account/support-pairs")
def push(
    context: Context,
    path: Annotated[str, Argument(help="A built folder, or an adapter.")],
    repo: Annotated[str, Argument(help="The repository on the Hub, as account/name.")],
    public: Annotated[bool, Option("--public", help="Let anyone see it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Upload datasets or an adapter to the Hugging Face Hub, privately by default."""
    result = call(context)
    if not as_json:
        visibility = "private" if result.private else "public"
        print(f"Uploaded {len(result.files)} files to {result.url} ({visibility})")
