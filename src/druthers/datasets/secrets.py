"""Masking credentials, which a model trained on them can later recite.

Patterns go by a known prefix or a telling name, not by randomness, so commit hashes and ids stay. Hyperscan
checks a text against them all in one pass, and `re` then masks the few that match.
"""

import re
from functools import cache
from threading import get_ident
from typing import Any

import hyperscan
import msgspec

from druthers.records import TOOLS, Message, ToolCall, as_json

MASK = "[REDACTED]"

# In each, the group is the secret. They match through JSON's escapes too, as in \nsk-... and \"token\":
_START, _QUOTE = r"(?:\b|\\[bfnrt]|\\u[0-9a-fA-F]{4})", r"""\\*["']?"""
_CERTAIN = [
    _START + r"([sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9+/=]{20,})",  # Stripe
    _START + r"((?:AKIA|ASIA)[A-Z0-9]{16})\b",  # AWS
    _START + r"((?:gh[pousr]|github_pat)_\w{20,}|glpat-[\w-]{20,})",  # GitHub, GitLab
    _START + r"((?:hf|gsk|npm|r8|shpat|dop_v1|lsv2_[a-z]{2})_[A-Za-z0-9]{30}\w*)",  # Hugging Face, Groq, ...
    _START + r"((?:xai|pplx|tvly|nvapi|pypi)-[A-Za-z0-9_]{30}[\w-]*)",
    _START + r"(xox[abeprs]-[A-Za-z0-9-]{10,})",  # Slack
    r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{20,})",
    _START + r"(AIza[\w-]{30,}|ya29\.[\w-]{20,}|SG\.[\w-]{16,}\.[\w-]{16,})",  # Google, SendGrid
    _START + r"(eyJ[\w-]{8,255}\.[\w-]{8,}\.[\w-]{8,})",  # JSON web tokens
    r"\.(eyJ[\w-]{8,}\.[\w-]{16,})",  # and those with a longer header, which is not the secret part
    r"(-----BEGIN [A-Z ]*PRIVATE KEY(?s:.*?)(?:-----END [A-Z ]*PRIVATE KEY[A-Z ]*-----|\Z))",
    r"://[^\s:/@]*:([^\s/]+)@",  # a password in a URL
    rf"(?i:authorization{_QUOTE}: *{_QUOTE}(?:basic|token) +)([A-Za-z0-9+/=]{{8,}})",
]
_WORDS = ["password", "passwd", "pwd", "passphrase", "secret", "token"]
_WORDS += [f"{kind}[_ -]?key" for kind in ("api", "access", "secret", "account", "private")]
# In any case, but with the first letter spelled out, which lets `re` skip ahead to it.
_NAMES = "|".join(f"{first}(?i:{word[1:]})" for word in _WORDS for first in (word[0], word[0].upper()))
# Prose and code match these too, so the value must also have a digit, and be no call or lookup.
_LIKELY = [
    _START + r"(sk-[\w-]{20,})",  # OpenAI, Anthropic
    _START + r"(?i:bearer) +([\w.~+/=-]{16,})",
    rf"""(?:{_NAMES}){_QUOTE}(?: *[:=] *| is:? ){_QUOTE}"""
    rf"""((?:[^\s"'\\(\[<{{$,;]|\\+u)(?:[^\s"'\\(\[,;]|\\+u){{7,}}[(\[]?)""",
]
_PATTERNS = _CERTAIN + _LIKELY
_NEEDLESS_ESCAPE = r"\\/|\\u00[0-7]"  # which some writers make, and which could hide any of the above


def may_hold_secret(text: bytes) -> set[int]:
    """The patterns that a text, or its JSON, matches. For nearly every text there are none."""
    matched: set[int] = set()
    _screen(get_ident()).scan(text, _note_match, context=matched)
    return matched


def redact(text: str) -> str:
    for index in sorted(may_hold_secret(text.encode()) - {len(_PATTERNS)}):
        text = re.sub(
            _PATTERNS[index], _masked if index < len(_CERTAIN) else _masked_unless_code, text, flags=re.ASCII
        )
    return text


def _masked(match: re.Match[str]) -> str:
    return match.string[match.start() : match.start(1)] + MASK + match.string[match.end(1) : match.end()]


def _masked_unless_code(match: re.Match[str]) -> str:
    return _masked(match) if re.search(r"\d", match[1]) and match[1][-1] not in "([" else match[0]


def redact_message(message: Message) -> Message:
    calls = tuple(ToolCall(call.id, call.name, _redact_json(call.arguments)) for call in message.tool_calls)
    content = _redact_json(message.content) if message.role == TOOLS else redact(message.content)
    return msgspec.structs.replace(message, content=content, tool_calls=calls)


def _redact_json(text: str) -> str:
    """Value by value, so that it stays JSON."""
    if not may_hold_secret(text.encode()):
        return text
    return as_json(_redact_value(msgspec.json.decode(text), ""))


def _redact_value(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {redact(key): _redact_value(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [_redact_value(item, name) for item in value]
    labelled = f"{name}: {value}"
    masked = redact(labelled)
    return value if masked == labelled else masked.partition(": ")[2]


@cache
def _screen(thread: int) -> Any:
    """One for each thread, because a database has working memory of its own."""
    database = hyperscan.Database()
    expressions = [pattern.encode() for pattern in (*_PATTERNS, _NEEDLESS_ESCAPE)]
    database.compile(expressions, list(range(len(expressions))), flags=hyperscan.HS_FLAG_SINGLEMATCH)
    return database


def _note_match(index: int, start: int, end: int, flags: int, matched: Any) -> None:
    matched.add(index)
