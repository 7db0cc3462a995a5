"""Damaged files and recipes give a result or an `InputError`, quickly and in little memory."""

import contextlib
import json
import os
import resource
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from exports import EXPORTS, Call
from helpers import PAIRS
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import samples
from synthetic import lab_runs

import druthers
from druthers.recipes.study import recipe
from druthers.training.data import read_data

SECONDS, BYTES = 20, 2**31
FUZZ = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "30")))
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["a", "[", "1e999", "../x", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "tuned", "a"]), inner)
    ),
    max_leaves=5,
)
ANSWERS = [
    row
    | {
        "context": "c",
        "judge_scores": {"j": 1},
        "judge_dimensions": {"coherence": 1},
        "adapter": None,
        "temperature": 1,
    }
    | {
        "base_policy_logprob": -2,
        "target_policy_logprobs": {"tuned": -2},
        "prompt_id": row["reference"],
        "finish_reason": "stop",
    }
    for row in samples(prompts=6, draws=1)
]
DUELS = [
    {"prompt": f"Q{n}", "a": "x", "b": "yy", "label": "a", "verdicts": {"j": ["a", "b"]}} for n in range(6)
]
READERS = {
    "build": (list(lab_runs(6, paragraphs=1)), lambda file, out: druthers.build(file, out=out)),
    "train": (PAIRS, lambda file, _: read_data(file, "dpo")),
    "sft": ([{"prompt": "Q", "completion": "A", "score": 9}] * 2, lambda file, _: read_data(file, "sft")),
    "judge": (
        ANSWERS,
        lambda file, out: druthers.judge(file, judge="exact:reference", baseline="base", out=out),
    ),
    "audit": (DUELS, lambda file, _: druthers.audit(file)),
    "evaluate": (ANSWERS, lambda file, _: druthers.evaluate(file)),
    "logged": (ANSWERS[:6], lambda file, _: druthers.evaluate(logged=file)),
    "compare": (ANSWERS, lambda file, _: druthers.compare(file)),
}
KEYS = [
    *recipe.Recipe.__struct_fields__,
    *(f"sample.{key}" for key in recipe.Sampling.__struct_fields__),
    *(f"evaluate.{key}" for key in recipe.Evaluating.__struct_fields__),
    *(f"arms.a.{key}" for key in recipe.Arm.__struct_fields__),
    *(f"{table}.{key}" for table in ("train", "arms.a.sweep") for key in recipe.TRAIN_TYPES),
    *(f"build.{key}" for key in recipe.BUILD_TYPES),
]
RECIPE = {"model": '"m"', "prompts": '"p.jsonl"', "arms.a.judge": '"regex:a"', "evaluate.judge": '"regex:b"'}
TOML_VALUES = st.sampled_from(["nan", "inf", "2020-01-01", "{}", "[[]]", "9" * 30]) | VALUES.map(json.dumps)


@contextlib.contextmanager
def capped():
    """Yield a scratch folder. Passing either cap raises an error that is no `InputError`."""

    def too_slow(*_):
        raise AssertionError("too slow")

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGALRM, too_slow)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES, limits[1]))
    signal.alarm(SECONDS)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(druthers.InputError):
            yield Path(folder)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


@st.composite
def damaged(draw, data):
    for _ in range(draw(st.integers(1, 4))):
        start, lost = draw(st.integers(0, len(data))), draw(st.sampled_from([0, 1, 1, 9, 10**6]))
        added = draw(
            st.binary(max_size=3) | st.sampled_from([b"\n", b'"', b"[" * 5000, b"\\ud800", b"9" * 5000])
        )
        data = data[:start] + added + data[start + lost :]
    return data


@pytest.mark.parametrize("name", READERS)
@FUZZ
@given(data=st.data())
def test_any_value_in_any_field_and_any_damage_to_the_bytes(name, data):
    rows, command = READERS[name]
    field, value = data.draw(st.sampled_from(sorted(rows[0]))), data.draw(VALUES)
    count = data.draw(st.sampled_from([1, len(rows)]))
    text = "".join(
        json.dumps(row | {field: value} if n < count else row) + "\n" for n, row in enumerate(rows)
    ).encode()
    for content in (text, data.draw(damaged(text))):
        with capped() as folder:
            (folder / "rows.jsonl").write_bytes(content)
            if hasattr(result := command(folder / "rows.jsonl", folder / "out"), "to_dict"):
                assert json.dumps(result.to_dict(), allow_nan=False)


@pytest.fixture(scope="module", params=EXPORTS)
def export(request, tmp_path_factory):
    calls = [Call(f"{n:016x}", "Be brief.", f"Q{n // 2}", f"A{n}", n % 2) for n in range(6)]
    EXPORTS[request.param](folder := tmp_path_factory.mktemp("export"), calls)
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}


@FUZZ
@given(data=st.data())
def test_any_damage_to_an_export(export, data):
    name = data.draw(st.sampled_from(sorted(export)))
    files = export | {name: data.draw(damaged(export[name]))}
    with capped() as folder:
        for each, content in files.items():
            (folder / each).write_bytes(content)
        assert druthers.build([folder / each for each in files], out=folder / "out").runs >= 1


@settings(FUZZ, max_examples=5 * FUZZ.max_examples)
@given(st.dictionaries(st.sampled_from(KEYS), TOML_VALUES, min_size=1, max_size=2), st.data())
def test_any_value_under_any_key_of_a_recipe_and_any_damage_to_it(changes, data):
    text = "".join(
        f"{key} = {f'[{value}]' if '.sweep.' in key else value}\n"
        for key, value in (RECIPE | changes).items()
    ).encode()
    for content in (text, data.draw(damaged(text))):
        with capped() as folder:
            (folder / "p.jsonl").write_text("".join(f'{{"prompt": "Q{n}"}}\n' for n in range(80)))
            (folder / "r.toml").write_bytes(content)
            assert druthers.run(folder / "r.toml", dry_run=True).stages
