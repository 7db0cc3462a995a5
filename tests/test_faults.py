"""Every long command killed, short of disk space, and run twice at once. FAULT_TRIALS sets how often."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
from contextlib import suppress
from fnmatch import fnmatch

import pytest
from chat_server import ChatServer
from helpers import pair
from planted import samples
from synthetic import lab_runs, write_lines

import druthers

TRIALS = int(os.environ.get("FAULT_TRIALS", "2"))
CONCURRENCY = 4
COMMANDS = {
    "build": "build {inputs}/log.jsonl --out out",
    "sample": "sample {inputs}/prompts.jsonl --model {model} -n 6 --batch-size 4 --out out/s.jsonl",
    "judge": "judge {inputs}/answers.jsonl --judge {server} --concurrency 4 --out out/j.jsonl",
    "logprobs": "logprobs {inputs}/answers.jsonl --model {model} --out out/l.jsonl",
    "train": "train {inputs}/pairs.jsonl --model {model} --batch-size 2 --out out",
    "export": "export {inputs}/adapter --out out",
    "compare": "compare {inputs}/answers.jsonl --out out/comparison.html",
    "run": "run {inputs}/study.toml --out out",
}
WITH_TIMES = (
    "*.done",
    "*run.json",
    "*metrics.jsonl",
    "*training.json",
    "*report.html",
    "checkpoint-*",
    "*/checkpoint-*",
)
STUDY = """model = "{model}"
prompts = "prompts.jsonl"
test = 0.5
general = false
sample.max_new_tokens = 30
arms.a.judge = "regex:a"
evaluate.judge = "regex:e"
"""
# Children fork from a process that has done the imports, so that faults land in the work.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [f"druthers.{name}" for name in ("recipes.run", "training.run", "models.local_speaker", "report.charts")]
    + ["openai", "transformers.models.phi.modeling_phi"]
)


def command_line(line, folder, most_bytes):
    """A traceback gives exit status 1."""
    from druthers.cli.commands import main

    os.setsid()
    os.chdir(folder)
    if most_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        sys.stderr = sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    sys.argv = ["druthers", *line.split()]
    main()


def start(line, folder, most_bytes=None):
    folder.mkdir(exist_ok=True)
    (process := FORKS.Process(target=command_line, args=(line, folder, most_bytes))).start()
    return process


def status(process):
    process.join(120)
    return process.exitcode


def outputs(folder):
    files = {
        str(file.relative_to(folder / "out")): file for file in (folder / "out").rglob("*") if file.is_file()
    }
    return {
        name: file.read_bytes()
        for name, file in files.items()
        if "/." not in f"/{name}" and not any(fnmatch(name, pattern) for pattern in WITH_TIMES)
    }


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, talker):
    folder = tmp_path_factory.mktemp("inputs")
    write_lines(folder / "log.jsonl", lab_runs(4000))  # large enough to be shared among processes
    write_lines(folder / "prompts.jsonl", ({"prompt": f"Say {n}"} for n in range(44)))
    write_lines(folder / "answers.jsonl", samples(prompts=50))
    write_lines(folder / "pairs.jsonl", (pair(f"Q{n}", "yes " * n, "no") for n in range(1, 60)))
    druthers.train(folder / "pairs.jsonl", model=talker, max_steps=1, out=folder / "adapter")
    (folder / "study.toml").write_text(STUDY.format(model=talker))
    with ChatServer(latency=0.01) as server:
        yield {"inputs": folder, "model": talker, "server": server.name}, server


@pytest.fixture(scope="module", params=COMMANDS)
def case(request, inputs, tmp_path_factory):
    """A command, its unbroken output and how long that took."""
    line, folder = COMMANDS[request.param].format(**inputs[0]), tmp_path_factory.mktemp("whole")
    status(start("--version", folder))
    started = time.perf_counter()
    assert status(start(line, folder)) == 0
    assert outputs(folder)
    return line, outputs(folder), time.perf_counter() - started


def assert_recovers(line, folder, whole):
    assert outputs(folder).items() <= whole.items()
    if not (line.startswith("export") and outputs(folder) == whole):  # which replaces nothing
        assert status(start(line, folder)) == 0
    assert outputs(folder) == whole
    assert [path for path in folder.rglob(".druthers-*") if path.is_dir()] == []
    shutil.rmtree(folder)


def test_a_kill_at_any_point_loses_no_finished_work(case, inputs, tmp_path):
    (line, whole, seconds), chance, requests = case, random.Random(0), inputs[1].requests
    for trial in range(TRIALS):
        requests.clear()
        process = start(line, tmp_path / "cwd")
        time.sleep(seconds * chance.uniform(0.05, 1))
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL if trial % 4 < 3 else signal.SIGINT)
        assert status(process) in (0, -signal.SIGKILL, 130)
        time.sleep(0.2)  # for its workers to notice
        assert_recovers(line, tmp_path / "cwd", whole)
        assert len(requests) <= 200 + 2 * CONCURRENCY


def test_a_full_disk_is_an_error_and_leaves_nothing_partial(case, tmp_path):
    (line, whole, _), chance = case, random.Random(0)
    for _ in range(TRIALS):
        most = int(max(map(len, whole.values())) ** chance.uniform(0.5, 0.99))
        assert status(start(line, tmp_path / "cwd", most)) == 2
        assert_recovers(line, tmp_path / "cwd", whole)


def test_of_two_commands_on_one_output_one_finishes_and_neither_spoils_it(case, tmp_path):
    (line, whole, seconds), chance = case, random.Random(0)
    for _ in range(TRIALS // 2):
        first = start(line, tmp_path / "cwd")
        time.sleep(seconds * chance.random() ** 3)
        assert sorted(map(status, [first, start(line, tmp_path / "cwd")])) in ([0, 0], [0, 2])
        assert outputs(tmp_path / "cwd") == whole
        shutil.rmtree(tmp_path / "cwd")
