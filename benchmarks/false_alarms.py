"""How often any check of `druthers compare` fires on two sets of samples from one model.

    python benchmarks/false_alarms.py SAMPLES

SAMPLES holds four or more judged answers of one model to each prompt. A trial deals them to two policies.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

import druthers


def alarms(answers, prompts, seed):
    chance, rows = random.Random(seed), []
    for draws in chance.sample(answers, prompts):
        policies = ["base", "base", "twin", "twin"]
        rows += [
            row | {"policy": policy} for row, policy in zip(chance.sample(draws, 4), policies, strict=True)
        ]
    return any(check.status == "fired" for check in druthers.compare(rows, general=rows).checks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--trials", type=int, default=400)
    given, by_prompt = parser.parse_args(), defaultdict(list)
    for row in map(json.loads, given.samples.read_bytes().splitlines()):
        by_prompt[row["prompt_id"]].append(row)
    for count in (10, 30, len(by_prompt)):
        fired = sum(alarms(list(by_prompt.values()), count, seed) for seed in range(given.trials))
        print(f"{count} prompts: an alarm in {fired} of {given.trials} trials")
