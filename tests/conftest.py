import json
import shutil

import pytest
from chat_server import ChatServer
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def jsonl(tmp_path):
    """Write rows, or ready-made lines, to a file."""

    def write(rows, name="rows.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
        return path

    return write


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A saved two-layer Llama with a chat template."""
    from tiny import tiny_model, tiny_tokenizer

    folder = tmp_path_factory.mktemp("tiny")
    tiny_model("llama").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A tiny model that writes a few letters and digits, and then stops."""
    from tiny import tiny_model, tiny_tokenizer

    folder, tokenizer = tmp_path_factory.mktemp("talker"), tiny_tokenizer()
    model = tiny_model("phi with a head bias", max_position_embeddings=2048)
    model.lm_head.bias[tokenizer.convert_tokens_to_ids([*"aeioukmnrst0123", "</s>"])] += 12
    model.lm_head.weight.mul_(0.3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def server():
    with ChatServer() as running:
        yield running
