"""The guides' commands run as written, on a tiny model, and every link in the manual leads somewhere."""

import csv
import re
import shlex
import shutil
from pathlib import Path
from string import Template

import pytest
from helpers import REAL_MODEL
from typer.testing import CliRunner

import druthers
from druthers.cli.commands import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def label_in_a_sheet(arguments):
    """In place of someone at the page."""
    command(*arguments, "--export", "sheet.csv")
    with open("sheet.csv", encoding="utf-8-sig", newline="") as file:
        rows = [f"{row['answer_id']},{len(row['response']) % 2}\n" for row in csv.DictReader(file)]
    Path("sheet.csv").write_text("".join(["answer_id,oracle_label\n", *rows]))
    command(*arguments, "--collect", "sheet.csv")


@pytest.fixture
def clone(tmp_path, monkeypatch, talker):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("*.out"))
    (tmp_path / "src").symlink_to(ROOT / "src")
    recipe = tmp_path / "examples/two_judges.toml"
    text = (
        recipe.read_text()
        .replace(REAL_MODEL, str(talker))
        .replace("max_pairs = 3", "max_pairs = 1\nmin_delta = 0.01")
    )
    recipe.write_text(text.replace("cross-encoder/ms-marco-MiniLM-L6-v2", "regex:a"))
    agent_recipe = tmp_path / "examples/agent/agent.toml"
    agent_recipe.write_text(agent_recipe.read_text().replace(REAL_MODEL, str(talker)))
    checks = tmp_path / "examples/judges.py"  # the tiny model writes one word, so these count letters
    checks.write_text(checks.read_text().replace(r'r"\w+"', r'r"\w"'))
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("clone")
@pytest.mark.parametrize("guide", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda path: path.stem)
def test_a_guide_runs(guide, talker):
    variables, written = {}, []
    for line in "".join(blocks(guide, "sh")).replace(REAL_MODEL, str(talker)).splitlines():
        first, *arguments = shlex.split(Template(line).substitute(variables))
        if first != "druthers":
            variables.update([first.split("=")])
        elif arguments[0] == "label":
            label_in_a_sheet(arguments)
        else:
            command(*arguments)
        written += re.findall(r"--out (\S+)", line)
    for code in blocks(guide, "python"):
        exec(code, {})
    assert [Path(path).exists() for path in written] == [True] * max(len(written), 1)


@pytest.mark.usefixtures("clone")
def test_the_documented_recipe_plans():
    Path("examples/shown.toml").write_text(blocks(ROOT / "docs/studies.md", "toml")[0])
    assert list(druthers.run("examples/shown.toml", dry_run=True).arms) == ["checker", "reward-model"]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_version_and_shell_completion_work():
    assert re.fullmatch(r"druthers \d+\.\d+\.\d+\n", command("--version"))
    typed = {"_DRUTHERS_COMPLETE": "complete_bash", "COMP_WORDS": "druthers evaluate --ba", "COMP_CWORD": "2"}
    assert CliRunner().invoke(app, env=typed, prog_name="druthers").output.split() == ["--baseline"]
