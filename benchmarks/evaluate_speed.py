"""How fast `evaluate` is, from files to result: `python benchmarks/evaluate_speed.py peers | growth`.

`peers` needs the extra of that name. There are two policies, with both answers to 5% of prompts labelled.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import scenarios as s
from racing import Command, race
from synthetic import write_lines

from druthers.readers.source import Rows

CJE = (
    "import sys, logging, cje; logging.disable()\n"
    "print(cje.analyze_dataset(fresh_draws_dir=sys.argv[1]).compare_policies('new', 'base'))"
)
FUNCTION = "import sys, druthers; print(druthers.evaluate(sys.argv[1]).to_dict())"


def write_inputs(folder: Path, prompts: int, texts: Sequence[dict]) -> dict[str, Command]:
    """The commands to time. DR reads the logs and the new policy's draws: as many rows as Direct."""
    random = np.random.default_rng(prompts)
    answers = s.GOOD_JUDGE.logged(random, s.paired(prompts // 20, prompts)(random), fresh=True)
    (draws := folder / "draws").mkdir(exist_ok=True)

    def rows(policy: int, logged: bool = False, labelled: bool = True):
        for n in np.flatnonzero(answers.policy == policy).tolist():
            prompt, words = int(answers.prompt[n]), round(np.exp(answers.length[n]) / 5)
            row = {"prompt_id": f"p{prompt}", "prompt": f"Question {prompt}?", "response": "word " * words}
            if texts:
                row["prompt"] += texts[prompt % len(texts)]["prompt"]
                row["response"] = texts[n * 7919 % len(texts)]["response"]
            row["judge_score"] = float(answers.score[n])
            if labelled and answers.labelled[n]:
                row["oracle_label"] = float(answers.label[n])
            if logged:
                targets = {"new": float(answers.log_ratios[1][n]) - 100}
                row |= {"base_policy_logprob": -100.0, "target_policy_logprobs": targets}
            yield row

    for policy, name in enumerate(s.NAMES):
        write_lines(draws / f"{name}_responses.jsonl", rows(policy))
    log = write_lines(folder / "log.jsonl", rows(0, logged=True))
    unlabelled = write_lines(folder / "new_responses.jsonl", rows(1, labelled=False))
    evaluate = ["-m", "druthers", "evaluate"]
    return {
        "Direct": [*evaluate, draws],
        "Direct, from Python": ["-c", FUNCTION, draws],
        "Direct, with the report": [*evaluate, draws, "--out", folder / "report.html"],
        "IPS": [*evaluate, "--logged", log],
        "DR": [*evaluate, unlabelled, "--logged", log],
        "DR, with base draws too": [*evaluate, unlabelled, draws / "base_responses.jsonl", "--logged", log],
    }


def peers(folder: Path, texts: Sequence[dict], rounds: int) -> None:
    commands = write_inputs(folder, 100_000, texts)
    results = race({"cje-eval": ["-c", CJE, folder / "draws"], **commands}, rounds)
    print(f"{sum(file.stat().st_size for file in (folder / 'draws').iterdir()) / 1e6:.0f} MB of draws")
    for name, (seconds, megabytes) in results.items():
        print(f"{name:26}{seconds:7.2f} s{results['cje-eval'].seconds / seconds:7.1f}×{megabytes:7.0f} MB")


def growth(folder: Path, texts: Sequence[dict], rounds: int) -> None:
    for prompts in (1_000, 100_000, 1_000_000):
        for name, (seconds, megabytes) in race(write_inputs(folder, prompts, texts), rounds).items():
            print(f"{prompts:>9,} prompts  {name:26}{seconds:7.2f} s{megabytes:7.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["peers", "growth"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--answers", type=Path, help="a folder of real prompts and responses to take text from"
    )
    given = parser.parse_args()
    real = [row for _, row in Rows(given.answers)] if given.answers else []
    with TemporaryDirectory() as scratch:
        {"peers": peers, "growth": growth}[given.part](Path(scratch), real, given.rounds)
