"""The file that --chat-template names. Reading it needs neither torch nor transformers."""

from pathlib import Path

from druthers.errors import InputError
from druthers.files import PathLike

HINT = "Give a Jinja chat template, saved as UTF-8"


def read_chat_template(path: PathLike | None) -> str | None:
    if path is None:
        return None
    try:
        template = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(path, f"it cannot be read ({error})", HINT) from None
    if "messages" not in template:
        raise InputError(path, "it does not use `messages`", HINT)
    return template
