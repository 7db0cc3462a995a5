"""The commands that run a whole study."""

from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from druthers.cli.app import NOT_SHIPPED, AsJson, Gate, OutFolder, Seed, app, call


@app.command(epilog="Example: druthers demo --out out/demo")
def demo(
    context: Context, out: OutFolder, seed: Seed = 0, gate: Gate = False, as_json: AsJson = False
) -> None:
    """Run the whole loop on a bundled log and a small model."""
    _finish(call(context), gate, as_json)


@app.command(epilog="Example: druthers run examples/two_judges.toml --dry-run")
def run(
    context: Context,
    recipe: Annotated[str, Argument(help="A TOML file.")],
    out: Annotated[str | None, Option(help="The folder to write.", show_default="RECIPE.out")] = None,
    seed: Annotated[int | None, Option(help="In place of the recipe's.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the stages and count the judge calls.")] = False,
    gate: Gate = False,
    as_json: AsJson = False,
) -> None:
    """Run the study that a recipe describes. Run again, it resumes."""
    _finish(call(context), gate, as_json)


def _finish(result: Any, gate: bool, as_json: bool) -> None:
    from druthers.cli.printing import show, show_study
    from druthers.report.study_summary import plan_summary, trials_summary

    if result.dry_run and not as_json:
        show(plan_summary(result))
    elif not as_json:
        show([block for name, arm in result.arms.items() for block in trials_summary(name, arm)])
        show_study(result.comparison)
        show([f"Report: {result.report}"])
    raise Exit(NOT_SHIPPED if gate and not result.ships else 0)
