"""Loading a user's Python file, for its checkers or its tools."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from traceback import extract_tb
from types import ModuleType

from druthers.errors import InputError
from druthers.records import Location, digest


def load_module(file: Path, source: bytes) -> ModuleType:
    """Run `source`, the contents of `file`. Cached bytecode could miss an edit within the same second."""
    module = ModuleType(f"druthers_user_{digest(str(file.resolve()))}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    sys.path.append(str(file.resolve().parent))  # as in a script, it may import its neighbors
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(source, str(file), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == str(file)]
        location = Location(str(file), (lines[-1] if lines else getattr(error, "lineno", None)) or 1)
        raise InputError(
            location, f"it fails on import ({describe_exception(error)})", "Repair the file"
        ) from None
    return module


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
