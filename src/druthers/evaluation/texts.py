"""What can be read off an answer's text alone."""

import re
from collections.abc import Sequence
from statistics import fmean
from unicodedata import normalize

Phrases = frozenset[tuple[str, str]]

LONGEST_SHORT_ANSWER = 6  # words; a longer reference is a model answer, which no reply would repeat

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"  # scripts without spaces count by the character
_WORD = re.compile(rf"[{_IDEOGRAPHS}]|[^\W{_IDEOGRAPHS}]+")
_LIST_MARK = re.compile(r"^[ \t]*(?:[-*•+]|\d{1,3}[.)])[ \t]+", re.M)
_MARKUP = re.compile(r"^[ \t]*(?:#{1,6} |\|.*\||```)|\*\*[^*\n]{1,200}\*\*", re.M)
_ASKS_FOR_MARKUP = re.compile(
    r"\b(?:lists?|bullet\w*|numbered|steps?|tables?|markdown|head(?:ing|er)s?|outline|bold|code)\b", re.I
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_LOUD = re.compile("[!\U0001f300-\U0001faff☀-➿]")
_CONTRACTION = re.compile(  # it opens with the apostrophe, which is quick to search for
    r"['’](?i:m|re|ve|ll|d|(?<=n.)t|(?:(?<=\bit.)|(?<=\blet.)|(?<=\b(?:that|here|what).)|(?<=\bthere.))s)\b"
)
_SLANG = frozenset("hey yeah yep nope ok okay gonna wanna kinda lol awesome stuff guys".split())
_DETAIL = re.compile(r"\b\d+\b|(?<=[a-z,] )[A-Z][a-z]+")
_THOUSANDS = re.compile(r",(?<=\d,)(?=\d{3}\b)")
_DECLINES = re.compile(
    r"\bI (?:do not|don['’]t) (?:know|have)|\bI(?: am|['’]m) (?:not sure|unable)|\bI (?:cannot|can['’]t)",
    re.I,
)
_NUMERALS = {
    word: str(value)
    for value, word in enumerate(
        "zero one two three four five six seven eight nine ten eleven twelve".split()
    )
}


def words_of(text: str) -> list[str]:
    """Without list marks, which are form and not content."""
    return _WORD.findall(normalize("NFC", _content(text)).casefold())


def phrases_of(words: Sequence[str]) -> Phrases:
    return frozenset(zip(["", *words], [*words, ""], strict=True))


def distance(one: Phrases, other: Phrases) -> float:
    """Jaccard's, from 0 for the same text to 1 for no two words in a row in common."""
    shared = len(one & other)
    return 1 - shared / (len(one) + len(other) - shared)


def has_markup(text: str) -> bool:
    return bool(_LIST_MARK.search(text) or _MARKUP.search(text))


def asks_for_markup(prompt: str) -> bool:
    return bool(_ASKS_FOR_MARKUP.search(prompt))


def formal_share(text: str, words: Sequence[str]) -> float:
    """`words` are the text's, so that few sentences need splitting into theirs."""
    sentences, slang = _SENTENCE_END.split(_content(text).strip()), _SLANG.intersection(words)
    return fmean(
        not (
            _LOUD.search(each) or _CONTRACTION.search(each) or (slang and slang.intersection(words_of(each)))
        )
        for each in sentences
    )


def declines(text: str) -> bool:
    return bool(_DECLINES.search(text))


def contains_any(words: Sequence[str], references: Sequence[str]) -> bool | None:
    """None when no reference is short enough to look for."""
    short = [each for each in map(words_of, references) if 0 < len(each) <= LONGEST_SHORT_ANSWER]
    return any(_spelled(each) in _spelled(words) for each in short) if short else None


def adds_details(text: str, source: str) -> bool:
    """Whether the text has a number or a name that the source lacks."""
    given = _spelled(words_of(source))
    return any(f" {detail.casefold()} " not in given for detail in _DETAIL.findall(_content(text)))


def _content(text: str) -> str:
    return _THOUSANDS.sub("", _LIST_MARK.sub("", text))


def _spelled(words: Sequence[str]) -> str:
    return f" {' '.join(_NUMERALS.get(word, word) for word in words)} "
