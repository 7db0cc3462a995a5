"""The commands on a real Ray cluster of two workers, and on fsspec URLs."""

import os
import signal
from pathlib import Path

import fsspec
import pytest
from helpers import read
from synthetic import lab_runs, write_lines

import druthers
from druthers import cluster
from druthers.datasets import gather

PROMPTS = [{"prompt": f"Say {n}"} for n in range(24)]
ANSWERS = [row | {"response": "a" * size} for row in PROMPTS for size in (1, 2, 3)]


@pytest.fixture(scope="module")
def ray():
    ray = pytest.importorskip("ray")
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**27)
    yield "auto"
    ray.shutdown()


@pytest.fixture
def loses_a_worker(monkeypatch, tmp_path):
    """One worker is killed once it has done a task's work, and before it has handed that in."""
    real, marks = cluster._in_folder, tmp_path / "workers"
    marks.mkdir()

    def doomed(*arguments):
        made = real(*arguments)
        (marks / str(os.getpid())).touch()
        try:
            (marks / "killed").touch(exist_ok=False)
        except FileExistsError:
            return made
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(cluster, "_in_folder", doomed)
    yield
    assert len(list(marks.iterdir())) >= 3


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.jsonl")}


@pytest.mark.usefixtures("loses_a_worker")
@pytest.mark.parametrize("options", [{}, {"no_clean": True}])
def test_build_writes_the_same_bytes(ray, tmp_path, monkeypatch, options):
    monkeypatch.setattr(gather, "PART_BYTES", 2**16)
    log = write_lines(tmp_path / "log.jsonl", [*lab_runs(200), "a broken row", *lab_runs(50, seed=1)])
    druthers.build(log, out=tmp_path / "here", **options)
    druthers.build(log, out=tmp_path / "there", ray=ray, **options)
    assert contents(tmp_path / "there") == contents(tmp_path / "here")
    assert 201 in [row["line"] for row in read(tmp_path / "there/dropped.jsonl")]


@pytest.mark.usefixtures("loses_a_worker")
def test_sample_and_logprobs_give_the_same_rows(ray, talker, tmp_path):
    results = []
    for address in (None, ray):
        drawn, scored = tmp_path / f"drawn-{address}.jsonl", tmp_path / f"scored-{address}.jsonl"
        usage = druthers.sample(PROMPTS, model=talker, n=3, max_new_tokens=20, out=drawn, ray=address).usage
        druthers.logprobs(drawn, model=talker, out=scored, ray=address)
        results.append((usage, read(drawn), [row["base_policy_logprob"] for row in read(scored)]))
    assert results[1][:2] == results[0][:2]
    assert results[1][2] == pytest.approx(results[0][2], abs=1e-3)


@pytest.mark.usefixtures("loses_a_worker")
@pytest.mark.parametrize("pairwise", [False, True])
def test_a_panel_gives_the_same_rows_and_a_rerun_pays_nothing(ray, server, tmp_path, pairwise):
    panel, files = (
        [server.name, lambda response: len(response) / 4],
        [tmp_path / side / "out.jsonl" for side in "ab"],
    )
    here = druthers.judge(ANSWERS, judge=panel, pairwise=pairwise, out=files[0])
    there = druthers.judge(ANSWERS, judge=panel, pairwise=pairwise, out=files[1], ray=ray)
    assert (read(files[1]), there.usage) == (read(files[0]), here.usage)
    assert druthers.judge(ANSWERS, judge=panel, pairwise=pairwise, out=files[1], ray=ray).usage.calls == 0


def test_a_workers_error_reads_as_a_local_one(ray, out):
    with pytest.raises(druthers.InputError, match=r"^<rows>, line 1: <lambda> returned 7\. Return a number"):
        druthers.judge(ANSWERS, judge=lambda response: 7, out=out, ray=ray)
    with pytest.raises(druthers.InputError, match="lost for good"):
        druthers.judge(ANSWERS[:1], judge=lambda response: os._exit(1), out=out, ray=ray)
    assert not out.exists()


def test_inputs_and_outputs_may_be_urls(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, log = fsspec.filesystem("memory"), write_lines(tmp_path / "log.jsonl", ANSWERS)
    store.put_file(str(log), "/bucket/logs/day.jsonl")
    judged = druthers.judge("memory://bucket/logs", judge="regex:aa", out="memory://bucket/judged.jsonl")
    assert druthers.build(judged.out, out="memory://bucket/data", ray=ray).out == "memory://bucket/data"
    druthers.build(druthers.judge(log, judge="regex:aa", out="judged.jsonl").out, out="data")
    for name in ("dpo.jsonl", "validation/dpo.jsonl"):
        assert store.cat(f"/bucket/data/{name}") == Path("data", name).read_bytes() != b""
    assert [file for file in Path(".druthers-mirror").rglob("*") if file.is_file()] == []
    assert [name for name in store.find("/bucket") if "/." in name] == []
    for source, target, message in (
        ("memory://bucket/gone.jsonl", "o", "gone.jsonl: it cannot be used"),
        ("nosuch://user:secret@host/x", "o", "^nosuch://host/x: it cannot be used"),
        (judged.out, "memory://bucket/logs", "not empty"),
        (judged.out, judged.out, "overwrite an input"),
    ):
        with pytest.raises(druthers.InputError, match=message):
            druthers.build(source, out=target)
