"""Progress and notices, on standard error so that standard output holds only the result."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from druthers.ranks import is_leader

SECONDS_BETWEEN_LINES = 10


def notice(text: str) -> None:
    if is_leader():
        print(text, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield `advance(amount, status)`: a bar on a terminal, and an occasional line in a log."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[status]}"))
    done, last_line = 0, time.monotonic()
    with Progress(
        *columns, console=console, disable=not (console.is_terminal and total and is_leader())
    ) as bar:
        task = bar.add_task(escape(title), total=total, status="")

        def advance(amount: int, status: str) -> None:
            nonlocal done, last_line
            done += amount
            if console.is_terminal:
                bar.update(task, completed=done, status=status)
            elif done == total or time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                notice(f"{title} {done}/{total} {status}".rstrip())
                last_line = time.monotonic()

        yield advance
