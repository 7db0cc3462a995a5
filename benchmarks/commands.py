"""Every command and its Python function, at a small size and at ten times that.

    python benchmarks/commands.py [COMMAND...]

Each figure is a whole process, start-up included. Memory is the peak of its largest process.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from hub_server import TOKEN, Hub
from synthetic import WORDS, lab_runs, write_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK_SECONDS = 4  # a quicker run is repeated, and the best of three counts
FROM_PYTHON = """import druthers, json, sys
name, given, options = json.loads(sys.argv[1])
getattr(druthers, name)(*given, **options)"""
# A process starts with its parent's peak memory, so a small one launches it.
LAUNCHER = """import os, subprocess, sys, time
started, quiet = time.perf_counter(), subprocess.DEVNULL
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=quiet, stderr=quiet).pid, 0)
print(status, time.perf_counter() - started, usage.ru_maxrss)"""
CHANCE = random.Random(41)


def text(words):
    return " ".join(CHANCE.choices(WORDS, k=CHANCE.randint(words // 2, words * 3 // 2)))


def log(runs):
    return str(write_lines(Path("log.jsonl"), lab_runs(runs, seed=41)))


def built(runs):
    subprocess.run(
        [sys.executable, "-m", "druthers", "build", log(runs), "--out", "built"], capture_output=True
    )
    return "built"


def answers(count, words=150):
    rows = (
        {
            "policy": policy,
            "prompt": f"Question {n}?",
            "response": text(words),
            "judge_score": (score := CHANCE.random()),
        }
        | {"oracle_label": score > CHANCE.random() if n % 10 == 0 else None}
        for n in range(count // 2)
        for policy in ("base", "tuned")
    )
    return str(write_lines(Path("answers.jsonl"), rows))


def duels(count):
    def verdicts():
        return {f"judge {n}": CHANCE.choices("ab", [3, 1], k=2) for n in range(6)}

    rows = (
        {"prompt": text(20), "a": text(150), "b": text(150), "label": "a", "verdicts": verdicts()}
        for _ in range(count)
    )
    return str(write_lines(Path("duels.jsonl"), rows))


def prompts(count):
    return str(
        write_lines(Path("prompts.jsonl"), ({"prompt": f"Tell of {n}: {text(6)}"} for n in range(count)))
    )


def pairs(count):
    rows = ({"prompt": f"{n} {text(10)}", "chosen": text(15), "rejected": text(15)} for n in range(count))
    return str(write_lines(Path("pairs.jsonl"), rows))


def adapter(_):
    command = ["-m", "druthers", "train", pairs(2), "--model", MODEL, "--out", "adapter"]
    subprocess.run([sys.executable, *command], capture_output=True)
    return "adapter"


def recipe(count):
    rows = (
        {"prompt": f"Q{n // 2}", "response": text(10), "score": 9 - 7 * (n % 2)} for n in range(count // 2)
    )
    keys = {
        "model": MODEL,
        "test": prompts(count),
        "general": False,
        "sample.max_new_tokens": 8,
        "evaluate.n": 1,
    }
    keys |= {"arms.a.logs": str(write_lines(Path("log.jsonl"), rows)), "evaluate.judge": "regex:the"}
    Path("study.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    return "study.toml"


# The input's maker, its small size, its unit and the options. A size of 1 does not grow.
CASES = {
    "build": (log, 3000, "runs", {"out": "out/data"}),
    "inspect": (built, 3000, "runs", {"out": "out/page.html"}),
    "push": (built, 300, "runs", {"repo": "team/pairs"}),
    "judge": (answers, 10_000, "answers", {"judge": "regex:cache", "out": "out/judged.jsonl"}),
    "audit": (duels, 2000, "pairs", {}),
    "label": (answers, 10_000, "answers", {"export": "out/sheet.csv"}),
    "evaluate": (answers, 10_000, "answers", {}),
    "compare": (answers, 10_000, "answers", {"out": "out/page.html"}),
    "sample": (prompts, 12, "prompts", {"model": MODEL, "max_new_tokens": 32, "out": "out/samples.jsonl"}),
    "logprobs": (
        lambda count: answers(count, 30),
        16,
        "answers",
        {"model": MODEL, "out": "out/scored.jsonl"},
    ),
    "train": (pairs, 6, "pairs", {"model": MODEL, "out": "out/adapter"}),
    "run": (recipe, 20, "test prompts", {"out": "out/study"}),
    "export": (adapter, 1, "adapter", {"out": "out/model"}),
    "demo": (None, 1, "demo", {"out": "out/demo"}),
}


def measured(arguments, environment=None):
    times = []
    while not times or (len(times) < 3 and times[0] < QUICK_SECONDS):
        shutil.rmtree("out", ignore_errors=True)
        launch = [sys.executable, "-c", LAUNCHER, sys.executable, *arguments]
        status, seconds, kilobytes = map(float, subprocess.check_output(launch, env=environment).split())
        if status:
            sys.exit(f"failed: {arguments}")
        times.append(seconds)
    return f"{min(times):.1f} s, {kilobytes / 1024:,.0f} MB"


def cells(name, source, options, environment):
    given = [source] if source else []
    spelled = (part for key, value in options.items() for part in (f"--{key.replace('_', '-')}", str(value)))
    command = ["-m", "druthers", name, *given, *(part for part in spelled if part != "--repo")]
    return [
        measured(each, environment)
        for each in (command, ["-c", FROM_PYTHON, json.dumps([name, given, options])])
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commands", nargs="*", default=[name for name in CASES if name != "demo"])
    names = parser.parse_args().commands
    with tempfile.TemporaryDirectory() as folder, Hub() as hub:
        os.chdir(folder)
        print(f"| `--help` | | {measured(['-m', 'druthers', '--help'])} | | | |")
        for name in names:
            (make, size, unit, options), row = CASES[name], []
            environment = os.environ | ({"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN} if name == "push" else {})
            for scale in (1, 10) if size > 1 else (1,):
                row += cells(name, make and make(size * scale), options, environment)
            print(f"| `{name}` | {size:,} {unit} | {' | '.join([*row, '', ''][:4])} |", flush=True)
