"""Keeping users' text from acting on a judge."""

import re
from collections.abc import Iterable

from druthers.records import digest

# A server's tokenizer is unknown, so these are the shapes that chat templates' control tokens take.
CONTROL_SHAPES = (
    r"<[|｜][^<>\s]{1,60}>|<\w{1,30}\|>|</?(?:s|think|bos|eos|(?:start|end)_of_\w+)>|<</?SYS>>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|TOOL_\w+|AVAILABLE_TOOLS)\]"
)


class Defuser:
    """Puts a space inside anything that a tokenizer would read as a control token."""

    def __init__(self, special_tokens: Iterable[str]) -> None:
        marks = (token for token in special_tokens if re.fullmatch(r"[^\w\s]\S{2,}", token))
        self._pattern = re.compile("|".join([CONTROL_SHAPES, *map(re.escape, marks)]))

    def __call__(self, text: str) -> str:
        count = 1
        while count:  # one token can lie inside another
            text, count = self._pattern.subn(lambda match: f"{match[0][0]} {match[0][1:]}", text)
        return text


def fenced(texts: dict[str, str]) -> str:
    """Each text between tags that hold a hash of them all, which no text can therefore contain."""
    code = digest(texts)[:8]
    return "\n\n".join(f"<{name} {code}>\n{text}\n</{name} {code}>" for name, text in texts.items())
