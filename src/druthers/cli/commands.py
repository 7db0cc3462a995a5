"""The `druthers` command."""

import sys
from concurrent.futures import BrokenExecutor
from importlib import import_module

from druthers.cli.app import BAD_INPUT, app
from druthers.errors import FULL, InputError

for stage in (
    "studies",
    "data",
    "judging",
    "training",
    "evaluation",
):  # each adds its commands, in this order
    import_module(f"druthers.cli.{stage}")


def main() -> None:
    try:
        app()
    except (InputError, OSError, BrokenExecutor) as error:
        from druthers.cli.printing import printable

        print(f"Error: {printable(_told(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)


def _told(error: Exception) -> str:
    if isinstance(error, BrokenExecutor):
        return "a worker process was killed, perhaps for want of memory. Run the command again."
    if isinstance(error, OSError) and error.errno in FULL:
        return "the disk is full. Free some space beside the output and in TMPDIR, and run the command again."
    return str(error)
