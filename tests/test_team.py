"""Two real training processes against one."""

import json
import subprocess
import sys

import pytest
import torch
from helpers import PAIRS, pair
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from druthers.models.chat import Tokens
from druthers.training.examples import Example
from druthers.training.team import shares

# The command, which also saves each step's gradient.
RECORDING = """
import os, torch
from druthers.cli.commands import main
from druthers.training.engine import Engine

run, gradients = Engine.run, []
def recording(self, step, scale=0):
    figures = run(self, step, scale)
    if scale:
        gradients.append(torch.cat([each.grad.flatten() for each in self.parameters]))
        torch.save(gradients, f"gradients-{os.environ.get('RANK', 'alone')}.pt")
    return figures
Engine.run = recording
main()
"""


def test_two_processes_have_the_gradients_of_one(tiny_folder, jsonl, tmp_path):
    jsonl([*PAIRS, *(pair(f"Q{n}", "yes " * n, "no") for n in range(1, 7))], "pairs.jsonl")
    jsonl([pair("Held out", "a", "b")], "held.jsonl")  # one group, so one process has none
    (tmp_path / "recording.py").write_text(RECORDING)
    options = (
        f"train pairs.jsonl --model {tiny_folder} --validation held.jsonl --batch-size 5 --epochs 2 --json"
    )
    launchers = {"one": [], "two": ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]}
    results = {}
    for name, launcher in launchers.items():
        command = [sys.executable, *launcher, "recording.py", *options.split(), "--out", name]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        results[name] = json.loads(done.stdout)
    alone, first, second = (torch.load(tmp_path / f"gradients-{rank}.pt") for rank in ("alone", 0, 1))
    assert len(alone) >= 4
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-3, atol=1e-5)
    losses = {name: [each["loss"] for each in result["history"]] for name, result in results.items()}
    assert losses["two"] == pytest.approx(losses["one"], abs=1e-5)
    weights = [load_file(tmp_path / name / "adapter_model.safetensors") for name in launchers]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-5)
    assert not list((tmp_path / "two").glob("checkpoint-*"))


@given(st.lists(st.integers(2, 60), min_size=1, max_size=12), st.integers(1, 5))
def test_every_group_has_one_owner_and_loads_differ_by_at_most_one_group(lengths, processes):
    step = [[Example(((Tokens((n,) * length, 1),),), None)] for n, length in enumerate(lengths)]
    dealt = [[len(group[0].sides[0][0].ids) for group in share] for share in shares(step, processes)]
    assert sorted(length for share in dealt for length in share) == sorted(lengths)
    assert max(map(sum, dealt)) - min(map(sum, dealt)) <= max(lengths)
