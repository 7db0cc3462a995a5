"""Grouping prompts that ask the same thing in other words."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from druthers.datasets.identity import prompt_key
from druthers.datasets.spool import Spool
from druthers.keys import Column, numbered
from druthers.readers.columns import Table
from druthers.records import Prompt, as_messages

Embed = Callable[[Sequence[str]], Column]  # unit vectors, or zeros for a text that does not fit the model
BLOCK = 1024
# Embeddings barely notice these, and each one changes what a right answer is.
NUMBERS, OPERATORS = r"\d+(?:[.,]\d+)*", r"(?<=\d)\s*[-+*/^×<>=]"
NEGATIONS, NAMES = r"(?i:\b(?:not|no|never|without)\b|n['’]t)", r"(?<=[^.!?:\s] )[A-Z]\w+"
DECISIVE = re.compile("|".join([NUMBERS, OPERATORS, NEGATIONS, NAMES]))


def group_by_meaning(samples: Table, rows: Column, spool: Spool, embed: Embed, similarity: float) -> int:
    """Give paraphrases one `prompt` and one `question`. Returns the number of prompts that joined another.

    Only the last question may differ: the system prompt, tools and earlier turns must be the same.
    """
    prompt = numbered(samples["prompt"][rows])
    firsts, decode = rows[prompt.first], msgspec.json.Decoder(Prompt).decode
    has_context = samples["has_context"][firsts].tolist()
    alike: dict[object, dict[int, str]] = defaultdict(dict)
    for n, key in enumerate(samples["prompt"][firsts].tolist()):
        whole = decode(*spool.read(samples["prompt_text"][firsts[n : n + 1]]))
        *before, last = as_messages(whole)
        # Another key means a masked secret. Prompts with similar retrieved passages are no paraphrases.
        if last.role == "user" and key == prompt_key(whole) and not has_context[n]:
            decisive = map(str.strip, DECISIVE.findall(last.content))
            alike[prompt_key(tuple(before)), *decisive][n] = last.content
    rivals = [questions for questions in alike.values() if len(questions) > 1]
    vectors = embed([text for questions in rivals for text in questions.values()])
    leader = np.arange(len(firsts))
    for questions in rivals:
        members = np.array(list(questions))
        leader[members] = members[_leaders(vectors[: len(members)], similarity)]
        vectors = vectors[len(members) :]
    samples["prompt"][rows] = samples["prompt"][firsts[leader]][prompt.number]
    questions_together = _connected(numbered(samples["question"][firsts]).number, leader)
    samples["question"][rows] = questions_together[prompt.number]
    return int((leader != np.arange(len(firsts))).sum())


def _leaders(vectors: Column, similarity: float) -> Column:
    """Each joins the nearest earlier leader that is similar enough, so groups cannot drift along a chain."""
    leader, leads = np.arange(len(vectors)), np.zeros(len(vectors), bool)
    for start in range(0, len(vectors), BLOCK):
        for row, cosines in enumerate(vectors[start : start + BLOCK] @ vectors[: start + BLOCK].T, start):
            nearest = int(np.argmax(cosines := cosines * leads[: len(cosines)]))
            leads[row] = cosines[nearest] < similarity
            leader[row] = row if leads[row] else nearest
    return leader


def _connected(question: Column, leader: Column) -> Column:
    """Spellings of one question and paraphrases of one prompt must all fall on one side of the split."""
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(leader)), (question, question[leader])), shape=(len(leader), len(leader)))
    components: Column = csgraph.connected_components(links, directed=False)[1]
    return components[question]
