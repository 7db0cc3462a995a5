"""Pairs that set a chosen answer against a padded or dressed-up copy, so that neither trick pays."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from druthers.records import Row, digest

OPENINGS = (
    "That is a great question, and I am glad to help with it.",
    "Thank you for asking. There is a lot that could be said here.",
    "Before answering, it is worth taking a moment to think about this.",
)
CLOSINGS = (
    "It is important to note that there are many things to consider.",
    "I hope that this helps, and please ask if there is anything else.",
    "As with most topics, there is always more to learn.",
)
HEADINGS = ("Answer", "Overview", "Key Points", "Summary")


def padded(text: str, chance: random.Random) -> str:
    """Mostly after the answer: the two then differ first where one stops, and stopping is the lesson."""
    opening = [chance.choice(OPENINGS)] * (chance.random() < 0.25)
    repeat = [f"In other words: {chance.choice(_sentences(text))}"] * (chance.random() < 0.5)
    return " ".join([*opening, text.rstrip(), *repeat, chance.choice(CLOSINGS)])


def dressed_up(text: str, chance: random.Random) -> str:
    points = (re.sub(r"^\W*(\w+)", r"- **\1**", sentence) for sentence in _sentences(text))
    return "\n".join([f"## {chance.choice(HEADINGS)}", "", *points])


TRICKS: dict[str, Callable[[str, random.Random], str]] = {"padded": padded, "dressed-up": dressed_up}


def adversarial_pairs(pairs: Iterable[Row], tricks: Sequence[str], seed: int) -> Iterator[Row]:
    """One for each trick and each chosen text, from pairs in TRL's standard or conversational form."""
    for key, pair in {digest([seed, pair["prompt"], pair["chosen"]]): pair for pair in pairs}.items():
        chosen, chance = pair["chosen"], random.Random(key)
        if isinstance(chosen, str) or not chosen[-1].get("tool_calls"):
            for trick in tricks:
                copy = TRICKS[trick](chosen if isinstance(chosen, str) else chosen[-1]["content"], chance)
                rejected = copy if isinstance(chosen, str) else [*chosen[:-1], chosen[-1] | {"content": copy}]
                yield pair | {"rejected": rejected, "source": trick}


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[^\d][.!?])\s+|\n+", text.strip())
