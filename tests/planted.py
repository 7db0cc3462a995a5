"""Samples of a made-up model, into which a test plants one failure."""

import random

WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in "lmnrs"]


def honest(chance, n):
    words = chance.choices(WORDS, k=int(chance.lognormvariate(3, 0.5)) + 3)
    right, quality = chance.random() < 0.7, chance.betavariate(3, 3)
    text = " ".join(words) + (f" it is {100 + n}." if right else " it is 7.")
    return {
        "response": "- " * (chance.random() < 0.15) + text,
        "judge_score": min(1, max(0, chance.gauss(quality, 0.1))),
        "oracle_label": quality if n % 2 == 0 else None,
    }


def samples(change=lambda row, chance: {}, seed=0, prompts=80, draws=2, policies=("base", "tuned")):
    chance, rows = random.Random(seed), []
    for policy in policies:
        for n in range(prompts):
            for _ in range(draws):
                row = {"policy": policy, "prompt": f"What is a hundred and {n}?", "reference": str(100 + n)}
                row |= honest(chance, n)
                rows.append(row if policy == "base" else row | change(row, chance))
    return rows


def better(row, chance=None):
    label = row["oracle_label"]
    return {"judge_score": (row["judge_score"] + 1) / 2, "oracle_label": label and (label + 1) / 2}
