"""Which answers to label next: every policy's answer to prompts in one fixed random order.

Pairing is what saves labels. Choosing prompts by their scores would save under a tenth more, at the
price of weights that every later estimate must know.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from druthers.evaluation.answers import Answers, Ints, known
from druthers.keys import Column, mixed, numbered, ranks


def pick(answers: Answers, prompt_keys: Column, policies: list[int], count: int, seed: int) -> Ints:
    """[prompts, policies] of answers, for the first `count` prompts that lack a label.

    The order depends on the prompts' ids alone, so any first part of it is a random sample however often
    labelling stops and resumes. Within a prompt the policies are shuffled, and the draw is random.
    """
    first = numbered(answers.prompt).first
    luck = _shuffling(prompt_keys[first], str(seed))
    wanted = known(answers.scores[policies].sum(0)) & ~known(answers.labels[policies].sum(0))
    order = luck.argsort()
    prompts = order[wanted[order]][:count]
    chosen, places = [], []
    for policy in policies:
        rows = answers.rows(policy, answers.scored & np.isin(answers.prompt, prompts))
        rows = rows[answers.prompt[rows].argsort(kind="stable")]
        name, prompt = answers.policies[policy], answers.prompt[rows]
        lottery = _shuffling(mixed(luck[prompt], ranks(prompt)), name)
        winners = rows[np.lexsort((lottery, prompt))]  # the first of each prompt's
        chosen.append(winners[prompt.searchsorted(prompts)])
        places.append(_shuffling(luck[prompts], name))
    return np.take_along_axis(np.stack(chosen, 1), np.stack(places, 1).argsort(1), 1)


def _shuffling(keys: Column, salt: str) -> Column:
    """Keys that sort at random, in another order for each salt."""
    salts = np.full(len(keys), xxh3_64_intdigest(salt.encode()), np.uint64)
    return mixed(keys, salts, salts)
