"""When two prompts, two questions or two answers are the same."""

import re
import string
import unicodedata

import msgspec
from xxhash import xxh3_64_intdigest

from druthers.records import Message, Prompt, Response

# White space, and the characters that look like nothing at all.
INVISIBLE = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\0\u200b\u200c\u200d\u2060\ufeff"
_NOT_ALPHANUMERIC = (string.punctuation + string.whitespace).encode()
_OTHER_PUNCTUATION = re.compile(r"[^\0-\x7f](?<!\w)")
ENDING_BYTES, ENDING_LETTERS = 128, 16
_NOT_STEADY = bytes(set(range(256)) - set(b"ghijklmopqsvwxyzGHIJKLMNOPQRSTVWXYZ"))
_PADDED_LINE = re.compile(rb"\n(?<=[ \t\r]\n)")  # opening with the rare byte makes the search quick
_LINE_END = re.compile(rb"(?<![ \t\r])[ \t\r]+\n")


def prompt_key(prompt: Prompt) -> int:
    """The whole input, exactly, except for the ids of tool calls, which differ on every run."""
    if isinstance(prompt, str):
        return xxh3_64_intdigest(prompt.encode())
    return xxh3_64_intdigest(msgspec.msgpack.encode(list(map(_essence, prompt))))


def question_key(prompt: Prompt) -> int:
    """The first question's letters and digits. Case, spacing, punctuation and later turns do not count."""
    if not isinstance(prompt, str):
        prompt = next((message for message in prompt if message.role == "user"), prompt[-1]).content
    if not prompt.isascii():
        prompt = _OTHER_PUNCTUATION.sub("", unicodedata.normalize("NFKC", prompt))
    return xxh3_64_intdigest(prompt.casefold().encode().translate(None, _NOT_ALPHANUMERIC))


def answer_bytes(answer: Response) -> bytes:
    """Equal for answers that differ only in line endings, outer white space or how accents are composed."""
    if not isinstance(answer, str):
        return msgspec.json.encode(list(map(_essence, answer)))
    data = answer.strip(INVISIBLE).encode()
    if b"\xcc" in data:  # the first byte of a combining accent
        data = unicodedata.normalize("NFC", data.decode()).encode()
    return _LINE_END.sub(b"\n", data) if _PADDED_LINE.search(data) else data


def ending_of(text: bytes) -> int:
    """A key that an answer's `answer_bytes` and its JSON, in any escaping, share. 0 when there is none.

    It is made of the last few of those letters that no escape uses.
    """
    letters = text[-ENDING_BYTES:].translate(None, _NOT_STEADY)[-ENDING_LETTERS:]
    return xxh3_64_intdigest(letters) if len(letters) == ENDING_LETTERS else 0


def undecoded_ending(json: bytes) -> int:
    """0 also where an accent is apart from its letter, since composing them would take the letter away."""
    return 0 if b"\xcc" in (tail := json[-ENDING_BYTES:]) or b"\\u03" in tail else ending_of(tail)


def answer_length(answer: Response) -> int:
    """In characters that the assistant wrote."""
    if isinstance(answer, str):
        return len(answer)
    turns = [message for message in answer if message.role == "assistant"]
    calls = [call for turn in turns for call in turn.tool_calls]
    return sum(len(turn.content) for turn in turns) + sum(len(c.name) + len(c.arguments) for c in calls)


def _essence(message: Message) -> list[str]:
    calls = (part for call in message.tool_calls for part in (call.name, call.arguments))
    return [message.role, message.content, *calls]
