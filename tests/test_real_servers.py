"""Teacher forcing, sampling, judging and exports on real servers, which `make servers` installs."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
import pytest
from helpers import REAL_MODEL, read
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import druthers

SERVERS = Path(__file__).parents[1] / ".servers"
ROWS = [
    {"prompt": "What is 2+2?", "response": "The answer is 4."},
    {"prompt": "Greet me.", "response": "Hello, café 😀"},
    {"prompt": "Greet me in Chinese.", "response": "你好"},
]

pytestmark = pytest.mark.skipif(not SERVERS.exists(), reason="needs `make servers`")


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    folder = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    converter = SERVERS / "llama.cpp/bin/convert_hf_to_gguf.py"
    subprocess.run([sys.executable, converter, folder, "--outtype", "f32", "--outfile", path], check=True)
    return path


@contextmanager
def running(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1"
    address = [] if "serve" in command else ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        [*command, *address], env=os.environ | {"OLLAMA_HOST": f"127.0.0.1:{port}"}
    ) as server:
        try:
            for _ in range(600):
                with suppress(OSError), urlopen(f"{url}/models"):
                    break
                assert server.poll() is None
                time.sleep(0.1)
            yield f"{REAL_MODEL}@{url}"
        finally:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()


@pytest.fixture(scope="module")
def llama_cpp_python(gguf):
    with running(SERVERS / "llama-cpp-python/bin/python", "-m", "llama_cpp.server", "--model", gguf) as model:
        yield model


def test_llama_cpp_python_is_refused_where_it_shifts_its_values(llama_cpp_python, tmp_path, out):
    """It does so when the text does not begin with the model's opening token."""
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    tokenizer.chat_template = turns + "{{ 'assistant: ' if add_generation_prompt }}"
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(druthers.InputError, match="shifted"):
        druthers.logprobs(ROWS, model=llama_cpp_python, tokenizer=tmp_path, out=out)


def test_llama_cpp_python_gives_the_local_values(llama_cpp_python, tmp_path):
    druthers.logprobs(ROWS, model=llama_cpp_python, out=tmp_path / "served.jsonl")
    druthers.logprobs(ROWS, model=REAL_MODEL, out=tmp_path / "local.jsonl")
    served, local = (
        [row["base_policy_logprob"] for row in read(tmp_path / f"{name}.jsonl")]
        for name in ("served", "local")
    )
    assert served == pytest.approx(local, rel=0.002)


@pytest.fixture(scope="module")
def llama_server(gguf):
    with running(SERVERS / "llama.cpp/bin/llama-server", "--model", gguf, "--ctx-size", "2048") as model:
        yield model


def test_llama_server_which_ignores_echo_is_refused(llama_server, out):
    with pytest.raises(druthers.InputError, match="ignores `echo`"):
        druthers.logprobs(ROWS, model=llama_server, out=out)
    assert not out.exists()


def assert_samples_and_judges(served, folder):
    """The long answer passes the server's window by less than a count of its words would show."""
    samples, judged = folder / "samples.jsonl", folder / "judged.jsonl"
    sampled = druthers.sample(
        [{"prompt": CHATS[0]}], model=served, temperature=0, max_new_tokens=16, out=samples
    )
    assert sampled.usage.prompt_tokens > sampled.usage.completion_tokens > 0
    rows = [*read(samples), {"prompt": "Count.", "response": "0123456789 " * 400}]
    assert druthers.judge(rows, judge=served, out=judged).usage.calls == 1
    short, long = read(judged)
    assert (len(short["judge_dimensions"]), long["judge_score"]) == (4, None)
    assert "context" in long["judge_error"]
    assert druthers.judge(rows[:1], judge=served, out=judged).usage.calls == 0
    return short["response"]


def test_llama_server_samples_and_judges(llama_server, tmp_path):
    assert "Paris" in assert_samples_and_judges(llama_server, tmp_path)


QUESTION = {"role": "user", "content": "What is the capital of France?"}
CHATS = [
    [QUESTION],
    [{"role": "system", "content": "Be kind."}, QUESTION],
    [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}, QUESTION],
]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model taught an answer that its base never gives, and what it says to each chat in torch."""
    folder = tmp_path_factory.mktemp("export")
    rows = [{"prompt": chat, "completion": "Squawk, ask a parrot."} for chat in CHATS]
    druthers.train(rows, model=REAL_MODEL, out=folder / "adapter", loss="sft", learning_rate=4e-3, epochs=14)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(SERVERS / "llama.cpp/bin"), prepend=os.pathsep)
        druthers.export(folder / "adapter", format="gguf", out=folder / "tuned")
    answers = []
    for adapter in (None, folder / "adapter"):
        options = {"adapter": adapter, "temperature": 0, "max_new_tokens": 16}
        druthers.sample(rows, model=REAL_MODEL, out=folder / "answers.jsonl", **options)
        answers.append([row["response"] for row in read(folder / "answers.jsonl")])
    assert [
        "Paris" in base and tuned == "Squawk, ask a parrot." for base, tuned in zip(*answers, strict=True)
    ] == [True] * 3
    return folder / "tuned"


def assert_answers_as_tuned(served):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    for chat in CHATS:
        body = json.dumps({"model": "tuned", "messages": chat, "temperature": 0, "max_tokens": 16}).encode()
        url = served.partition("@")[2] + "/chat/completions"
        with urlopen(Request(url, body, {"Content-Type": "application/json"})) as reply:
            answer = json.load(reply)
        assert answer["choices"][0]["message"]["content"] == "Squawk, ask a parrot."
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert answer["usage"]["prompt_tokens"] == len(prompt)


def test_llama_server_gives_the_tuned_models_answers(exported):
    with running(SERVERS / "llama.cpp/bin/llama-server", "--model", exported / "model.gguf") as served:
        assert_answers_as_tuned(served)


def test_ollama_gives_the_tuned_models_answers_and_is_refused_for_teacher_forcing(
    exported, tmp_path, monkeypatch
):
    for name, value in {
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": "2048",
        "OLLAMA_MODELS": tmp_path / "models",
        "HOME": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    with running(ollama := SERVERS / "ollama/bin/ollama", "serve") as served:
        url = served.partition("@")[2]
        monkeypatch.setenv("OLLAMA_HOST", url.removesuffix("/v1"))
        subprocess.run([ollama, "create", "tuned", "-f", exported / "Modelfile"], check=True)
        assert_answers_as_tuned(served)
        assert assert_samples_and_judges(f"tuned@{url}", tmp_path) == "Squawk, ask a parrot."
        with pytest.raises(druthers.InputError, match="cannot score a given answer"):
            druthers.logprobs(ROWS, model=f"tuned@{url}", tokenizer=REAL_MODEL, out=tmp_path / "out.jsonl")
