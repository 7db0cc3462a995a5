"""How fast `build` is: `python benchmarks/build_speed.py peers | growth | readers`.

Every figure is a whole process, with its output on a memory-backed folder.
"""

import argparse
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import racing
from exports import EXPORTS, Call
from racing import Command, Measure
from synthetic import lab_runs, real_paragraphs, write_lines
from xxhash import xxh3_64_intdigest

DATASETS = ("sft", "dpo", "kto", "reward", "trajectory")
WRITE = (
    "import sys, os; os.mkdir(sys.argv[2]); block = os.urandom(2**20)\n"
    "file = open(sys.argv[2] + '/bytes', 'wb')\n"
    "for _ in range(int(sys.argv[1]) >> 20): file.write(block)"
)
FUNCTION = "import sys, druthers; druthers.build(sys.argv[1], out=sys.argv[2])"


def seconds_of(command: Command, out: Path) -> float:
    shutil.rmtree(out, ignore_errors=True)
    return racing.seconds_of([*command, out])


def race(commands: dict[str, Command], out: Path, rounds: int) -> dict[str, Measure]:
    writing = {name: [*command, out] for name, command in commands.items()}
    return racing.race(writing, rounds, partial(shutil.rmtree, out, ignore_errors=True))


def build(log: Path, *options: str) -> Command:
    return ["-m", "druthers", "build", log, *options, "--out"]


def fingerprint(folder: Path) -> list[int]:
    """The same for the same rows, in any order and with any escaping."""
    sums = []
    for name in DATASETS:
        with (folder / f"{name}.jsonl").open("rb", buffering=2**20) as file:
            sums.append(sum(xxh3_64_intdigest(msgspec.json.encode(msgspec.json.decode(row))) for row in file))
    return sums


def peers(scratch: Path, out: Path, rounds: int, answers: Path | None) -> None:
    runs = lab_runs(200_000, pool=real_paragraphs(answers) if answers else ())
    log, script = write_lines(scratch / "log.jsonl", runs), Path(__file__).with_name("peers.py")
    commands = {name: [script, name.lower(), log] for name in ("DuckDB", "Polars")}
    commands["build --no-clean"] = build(log, "--no-clean")
    prints = []
    for command in commands.values():
        seconds_of(command, out)
        prints.append(fingerprint(out))
    if prints.count(prints[0]) != len(prints):
        sys.exit("the three outputs differ")
    written = sum(path.stat().st_size for path in out.iterdir())
    commands |= {"build": build(log), "druthers.build()": ["-c", FUNCTION, log]}
    results = race(commands | {"writing as many bytes": ["-c", WRITE, written]}, out, rounds)
    best = min(results["DuckDB"].seconds, results["Polars"].seconds)
    print(f"{log.stat().st_size / 1e9:.2f} GB in, {written / 1e9:.2f} GB out, the same rows from all three")
    for name, (seconds, megabytes) in results.items():
        print(f"{name:24}{seconds:7.2f} s{best / seconds:7.2f}× the faster peer{megabytes:7.0f} MB")


def growth(scratch: Path, out: Path, rounds: int) -> None:
    shapes = {
        "1,000 runs of 5 kB": lab_runs(1_000),
        "20,000 runs of 5 kB": lab_runs(20_000, seed=1),
        "200,000 runs of 5 kB": lab_runs(200_000, seed=1),
        "200,000 runs of 1 kB": lab_runs(200_000, paragraphs=1, seed=2),
        "2,000,000 runs of 1 kB": lab_runs(2_000_000, paragraphs=1, seed=2),
        "one prompt, 10,000 runs": lab_runs(10_000, per_prompt=10_000),
        "one prompt, 100,000 runs": lab_runs(100_000, per_prompt=100_000),
    }
    for name, runs in shapes.items():
        seconds, megabytes = race({name: build(write_lines(scratch / "log.jsonl", runs))}, out, rounds)[name]
        print(f"{name:28}{seconds:7.2f} s{megabytes:7.0f} MB", flush=True)


def readers(scratch: Path, out: Path, rounds: int) -> None:
    calls = [
        Call(run["run_id"], "Answer in Markdown.", run["task"], run["output_r1"], run["final_score"] / 10)
        for run in lab_runs(50_000, seed=3)
    ]
    for name, export in EXPORTS.items():
        (folder := scratch / "export").mkdir()
        export(folder, calls)
        seconds, megabytes = race({name: build(folder)}, out, rounds)[name]
        print(f"{name:18}{seconds:7.2f} s{megabytes:7.0f} MB", flush=True)
        shutil.rmtree(folder)
    seconds_of(build(write_lines(scratch / "log.jsonl", map(Call.row, calls))), built := scratch / "built")
    inspecting = {"inspect": ["-m", "druthers", "inspect", built, "--out"]}
    seconds, megabytes = race(inspecting, scratch / "inspection.html", rounds)["inspect"]
    print(f"{'inspect':18}{seconds:7.2f} s{megabytes:7.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["peers", "growth", "readers"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory-folder", default="/dev/shm")
    parser.add_argument(
        "--answers", type=Path, help="for peers: a folder of real responses to take text from"
    )
    given = parser.parse_args()
    with TemporaryDirectory() as on_disk, TemporaryDirectory(dir=given.memory_folder) as in_memory:
        parts = {"peers": partial(peers, answers=given.answers), "growth": growth, "readers": readers}
        parts[given.part](Path(on_disk), Path(in_memory, "out"), given.rounds)
