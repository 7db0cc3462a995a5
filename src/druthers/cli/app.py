"""What the commands share: parse, call the function of the same name, print.

Each command imports what it prints only when it runs, which keeps `--help` quick.
"""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

from typer import Context, Exit, Option, Typer

import druthers
from druthers.ranks import is_leader

BAD_INPUT, NOT_SHIPPED = 2, 3

app = Typer(
    help="Turn scored run logs into a better model, and say honestly whether it is better.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Adapter = Annotated[str | None, Option(help="An adapter folder, as train writes.")]
Alpha = Annotated[float, Option(help="The error rate: 0.05 gives 95% intervals.")]
AnyModel = Annotated[str, Option(help="A folder, a Hub id, an adapter, or NAME@URL for a served model.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Baseline = Annotated[str | None, Option(help="The policy to compare with.", show_default="base")]
ChatTemplate = Annotated[str | None, Option(help="A Jinja chat template to use in place of the model's.")]
Concurrency = Annotated[int | None, Option(help="Requests to a server at once.", show_default="8")]
Gate = Annotated[bool, Option("--gate", help="Exit with status 3 unless every verdict is ship.")]
Margin = Annotated[float, Option(help="The least gain that ships. Below 0, a loss to accept.")]
Model = Annotated[str, Option(help="A Hugging Face model: a folder or a Hub id.")]
OneLook = Annotated[
    bool, Option("--one-look", help="The number of labels was fixed before any result was seen.")
]
OutFile = Annotated[str, Option(help="The JSONL file to write.")]
OutFolder = Annotated[str, Option(help="The folder to write.")]
OutReport = Annotated[str | None, Option(help="An HTML report to write.")]
Ray = Annotated[str | None, Option(help="Share the work on a Ray cluster: local, auto or HOST:PORT.")]
Fields = Annotated[
    list[str] | None, Option(help="Where the rows keep a field, such as prompt=question or group=task_id.")
]
Score = Annotated[
    list[str] | None, Option(help="The logged score to use, or a mix such as correctness=2,toxicity=-1.")
]
Scale = Annotated[list[str] | None, Option(help="The scores' scale, such as 1-5, 0-100 or NAME=1-5.")]
ScoreScope = Annotated[
    str, Option(help="The part of a logged conversation that is its response: the last turn, or the episode.")
]
Seed = Annotated[int, Option(help="The same input and seed give the same output.")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"druthers {version('druthers')}")
        raise Exit


@app.callback()
def _general(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def call(context: Context, **parsed: object) -> Any:
    options = context.params | parsed
    options.pop("gate", None)
    as_json = options.pop("as_json")
    with redirect_stdout(sys.stderr):
        result = getattr(druthers, str(context.info_name))(**options)
    if not is_leader():
        raise Exit
    if as_json:
        print(json.dumps(result.to_dict(), allow_nan=False))
    return result
