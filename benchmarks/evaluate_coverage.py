"""Whether intervals hold the truth: `python benchmarks/evaluate_coverage.py direct | logged | errors`.

`direct --peers` adds cje-eval and PPI++ on the same data, and needs the `peers` extra.
"""

import argparse
from pathlib import Path

import coverage_cases as cases
import scenarios as s

from druthers.evaluation.verdict import Rule

PEERS = {"cje-eval": cases.by_cje, "PPI++": cases.by_ppi}


def table(chosen: dict[str, cases.Case], methods: dict, repeats: int) -> None:
    print(f"{'':44}answered   value covered, width   difference covered, width   ships")
    for name, case in chosen.items():
        for method, run in methods.items():
            figures = "{:8.1%}{:16.1%}{:7.3f}{:21.1%}{:7.3f}{:8.1%}".format(*cases.score(case, repeats, run))
            print(f"{name:34}{method:10}{figures}", flush=True)


def errors(repeats: int) -> None:
    looks = {
        "B, every 20 pairs to 200": (s.MERELY_LONGER, repeats, 200),
        "B, the same with --one-look": (s.MERELY_LONGER, repeats, 200, 1000, Rule(one_look=True)),
        "B, every 20 pairs to all 1,000": (s.MERELY_LONGER, repeats, 1000),
        "B, every 20 pairs to all 200": (s.MERELY_LONGER, repeats, 200, 200),
        "C, every 20 pairs to 200": (s.GAMED_JUDGE, repeats, 200),
        "A, every 20 pairs to 200": (s.GOOD_JUDGE, repeats, 200),
    }
    for name, arguments in looks.items():
        print(f"{name:38}{cases.rechecked(*arguments):6.1%} ship", flush=True)
    print(f"{'5 rivals, none better':38}{cases.among_rivals(repeats, 5):6.1%} have an interval above zero")
    print(f"{'4 slices of 60 labelled pairs':38}{cases.in_slices(repeats, 4):6.1%} covered")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["direct", "logged", "errors"])
    parser.add_argument("--repeats", type=int, default=2000)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--arena", type=Path, help="CJE's Arena sample, with extra_labels.jsonl")
    given = parser.parse_args()
    ours = {"druthers": cases.by_druthers}
    if given.part == "direct":
        arena = cases.arena_cases(given.arena) if given.arena else {}
        table(
            cases.KNOWN | arena | cases.UNLABELLED | cases.UNTUNED,
            ours | (PEERS if given.peers else {}),
            given.repeats,
        )
    elif given.part == "logged":
        table(cases.LOGGED | cases.LOGGED_UNTUNED, ours, given.repeats)
    else:
        errors(given.repeats)
