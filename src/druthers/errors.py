"""The one error that users are meant to see. Anything else is a bug and keeps its traceback."""

import errno
import sys
from importlib.util import find_spec

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
EXTRAS = {
    "train": ("torch", "transformers", "peft"),
    "served": ("openai",),
    "ray": ("ray",),
    "quantise": ("bitsandbytes",),
    "gguf": ("gguf", "sentencepiece"),
    "tensorboard": ("tensorboard",),
    "wandb": ("wandb",),
}


class InputError(ValueError):
    """Bad input or settings: where it is, what is wrong, and what to do about it."""

    def __init__(self, where: object, cause: str, remedy: str) -> None:
        super().__init__(where, cause, remedy)
        self.where, self.cause, self.remedy = str(where), cause, remedy

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}. {self.remedy}."


class RowError(Exception):
    """What is wrong with a row, said by code that does not know where the row is."""

    def __init__(self, cause: str, remedy: str, reason: str = "unreadable_row") -> None:
        super().__init__(cause, remedy, reason)
        self.cause, self.remedy, self.reason = cause, remedy, reason

    def at(self, where: object) -> InputError:
        return InputError(where, self.cause, self.remedy)


class FileError(RowError):
    """A fault that no row after it can be trusted past, such as a broken archive or a passed limit."""


def require(holds: bool, option: str, value: object, wanted: str) -> None:
    if not holds:
        raise InputError(option, f"{value} is not allowed", f"Give {wanted}")


def require_extra(extra: str, also: str = "") -> None:
    """`also` is a package of the extra that only some of its uses need."""
    for package in filter(None, (*EXTRAS[extra], also)):
        if find_spec(package) is None:
            remedy = f'Install the {extra} extra: {sys.executable} -m pip install "druthers[{extra}]"'
            raise InputError(package, "this command needs it, and it is not installed", remedy)
