import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import scenarios as s
from typer.main import get_command

import druthers
from druthers.cli.commands import app

COMMANDS = get_command(app).commands
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from druthers.cli.commands import main; main()"
LOG = [{"prompt": "Q", "response": "a", "score": 9}, {"prompt": "Q", "response": "b", "score": 2}]
LABELLED = s.paired(40, 60)


@pytest.fixture
def command(tmp_path):
    def run(*arguments, torch=False):
        program = (
            [Path(sys.executable).with_name("druthers")] if torch else [sys.executable, "-c", WITHOUT_TORCH]
        )
        return subprocess.run([*program, *arguments], capture_output=True, text=True, cwd=tmp_path)

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_the_options_and_defaults_of_its_function(name):
    def defaults(function):
        return {p.name: p.default for p in inspect.signature(function).parameters.values()}

    shown = defaults(inspect.unwrap(COMMANDS[name].callback))
    assert defaults(getattr(druthers, name)) == {
        n: shown[n] for n in shown.keys() - {"context", "gate", "as_json"}
    }


def test_every_option_is_documented():
    manual = (Path(__file__).parents[1] / "docs/commands.md").read_text()
    for name, command in COMMANDS.items():
        general, _, rest = manual.partition(f"## {name}\n")
        section = general.partition("\n## ")[0] + rest.partition("\n## ")[0]
        options = [
            option for parameter in command.params for option in parameter.opts if option.startswith("-")
        ]
        assert [option for option in options if f"`{option}" not in section] == []


def test_the_commands_chain_from_prompts_to_a_verdict(command, jsonl, tiny_folder, tmp_path):
    jsonl([{"prompt": f"Say {n}"} for n in range(10)], "prompts.jsonl")
    (tmp_path / "j.py").write_text(
        "print('hello')\ndef spread(response): print(1); return ord(response[:1] or 'a') % 11 / 10"
    )

    def step(line):
        done = command(*line.split(), "--json", torch=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert (
        step(f"sample prompts.jsonl --model {tiny_folder} -n 20 --max-new-tokens 400 --out s.jsonl")[
            "samples"
        ]
        == 200
    )
    step("judge s.jsonl --judge j.py:spread --out log.jsonl")
    built = step("build log.jsonl --out data")
    trained = step(
        f"train data --model {tiny_folder} --out adapter --lora-targets q_proj,v_proj --max-steps 2"
    )
    assert (
        trained["pairs"] + trained["dropped"].get("over_max_length", 0) == built["rows"]["train"]["dpo"] > 0
    )
    step(f"sample prompts.jsonl --model {tiny_folder} --adapter adapter --max-new-tokens 8 --out t.jsonl")
    step("judge s.jsonl t.jsonl --judge j.py:spread --out judged.jsonl")
    assert step("evaluate judged.jsonl") == druthers.evaluate(tmp_path / "judged.jsonl").to_dict()


def test_build_prints_its_analysis_without_torch(command, jsonl):
    log = jsonl([row | {"task_type": "[red]\x1b[2Jx"} for row in [*LOG, LOG[0]]])
    lines = [line.split() for line in command("build", log, "--out", "data").stdout.splitlines()]
    for expected in ("crossrun 1", "points 7.00 7.00 7.00 7.00", "[red] [2Jx 1", "duplicate 1"):
        assert expected.split() in lines


@pytest.mark.parametrize(("gain", "status", "word"), [(1, 0, "SHIP"), (-1, 3, "HOLD"), (0, 3, "UNDECIDED")])
def test_the_gate_passes_only_a_ship(command, jsonl, gain, status, word):
    path = jsonl(s.Scenario(gain=gain).rows(LABELLED))
    gated = command("evaluate", path, "--gate")
    assert (gated.returncode, command("evaluate", path).returncode) == (status, 0)
    assert f"{word} new against base" in gated.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build gone.jsonl --out o", "gone.jsonl: no such file or folder. Check the path."),
        ("build log.jsonl --out log.jsonl/o", "not a folder that can be written"),
        ("evaluate broken.jsonl", "broken.jsonl, line 1: not valid JSON"),
        ("audit log.jsonl", "log.jsonl, line 1: no `a` and `b`"),
        ("judge log.jsonl --judge a.py --out o", "path.py:function"),
        ("sample log.jsonl --model m --out o", "Install the train extra"),
        ("demo --out o", "Install the train extra"),
    ],
)
def test_bad_input_exits_2_with_a_remedy_and_writes_nothing(command, jsonl, tmp_path, line, message):
    files = {jsonl(LOG, "log.jsonl"), jsonl(["{"], "broken.jsonl")}
    done = command(*line.split(), "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert set(tmp_path.iterdir()) == files


def test_a_small_build_loads_no_slow_library(jsonl, out):
    arguments = ["-X", "importtime", "-m", "druthers", "build", jsonl(LOG), "--out", out]
    loaded = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stderr
    assert [name for name in ("numpy", "scipy.special", "matplotlib", "pyarrow") if name in loaded] == [
        "numpy"
    ]
