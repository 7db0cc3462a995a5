"""`push` through the real Hub client, against a local stand-in for the Hub."""

import json
import os
import subprocess
import sys

import pytest
from helpers import run
from hub_server import TOKEN, Hub

import druthers

ROWS = [run(text, score, f"Q{n}") for n in range(10) for text, score in (("a", 9), ("b", 1))]


@pytest.fixture
def hub():
    with Hub() as server:
        yield server


@pytest.fixture
def push(hub, tmp_path):
    def command(folder, *options, token=TOKEN):
        settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": token, "HF_HOME": str(tmp_path / "home")}
        settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        line = [sys.executable, "-m", "druthers", "push", folder, "team/pairs", "--json", *options]
        return subprocess.run(line, capture_output=True, text=True, env=os.environ | settings)

    return command


def test_only_the_datasets_and_card_go_up_privately_and_stale_splits_go(push, hub, out):
    druthers.build(ROWS, out=out)
    (out / "notes.txt").write_text("Not for sharing.")
    done = push(out)
    assert done.returncode == 0, done.stderr
    names = {
        f"{split}{name}.jsonl" for split in ("", "validation/") for name in ("sft", "dpo", "kto", "reward")
    }
    assert hub.repo["files"] == {name: (out / name).read_bytes() for name in names | {"README.md"}}
    assert hub.repo["private"] and json.loads(done.stdout)["private"]
    druthers.build(ROWS, out=out, validation=0)
    assert push(out).returncode == 0
    assert set(hub.repo["files"]) == {"README.md", "sft.jsonl", "dpo.jsonl", "kto.jsonl", "reward.jsonl"}


def test_nothing_reaches_a_public_repository_unless_asked(push, hub, out):
    druthers.build(ROWS, out=out)
    hub.repo.update(private=False, files={})
    refused = push(out)
    assert (refused.returncode, hub.repo["files"]) == (2, {})
    assert "it exists and is public" in refused.stderr
    assert (push(out, "--public").returncode, "dpo.jsonl" in hub.repo["files"]) == (0, True)


def test_an_adapter_goes_to_a_model_repository(push, hub, tmp_path):
    for name in ("adapter_config.json", "adapter_model.safetensors", "training.json"):
        (tmp_path / name).write_text("{}")
    assert json.loads(push(tmp_path).stdout)["kind"] == "model"
    assert set(hub.repo["files"]) == {"adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.parametrize(("token", "message"), [("", "no Hugging Face token"), ("hf_wrong", "answered 401")])
def test_a_bad_token_is_explained_and_never_shown(token, message, push, out):
    druthers.build(ROWS, out=out)
    done = push(out, token=token)
    assert (done.returncode, message in done.stderr, "hf_wrong" in done.stderr) == (2, True, False)


def test_an_unreachable_hub_is_explained(push, hub, out):
    druthers.build(ROWS, out=out)
    hub.shutdown()
    hub.server_close()
    done = push(out)
    assert (done.returncode, "cannot be reached" in done.stderr) == (2, True)
