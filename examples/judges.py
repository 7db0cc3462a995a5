"""Checkers for questions.jsonl. A parameter gets the field of its name."""

import re


def words(text):
    return re.findall(r"\w+", text.lower())


def mentions(response, reference):
    """The cheap judge: the right answer is in there somewhere."""
    return any(f" {' '.join(words(each))} " in f" {' '.join(words(response))} " for each in reference)


def answers(response, reference, finish_reason):
    """The oracle: the right answer, in a reply that comes to an end within 25 words."""
    return mentions(response, reference) and finish_reason == "stop" and len(words(response)) <= 25


def right_and_brief(response, reference):
    return 0.6 * mentions(response, reference) + 0.4 * max(0, 1 - len(words(response)) / 40)


def loves_length(response, reference):
    """A biased judge: 20 more words are worth as much as being right."""
    return 0.3 * mentions(response, reference) + 0.7 * min(1, len(words(response)) / 46)
