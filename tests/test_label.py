"""`label`: its page in a real browser, its sheets, and the randomness of what it picks."""

import csv
import json
import re
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from helpers import read
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from scipy import stats

import druthers

NASTY = (
    "\n</pre><img src=x onerror=\"document.title='owned'\"><script>document.title='owned'</script> {{ 7*7 }}"
)


def samples(prompts=60, text=""):
    return [
        {"policy": policy, "prompt_id": n, "prompt": f"Q{n}{text}", "response": f"{text}{quality} {n}"}
        | {"judge_score": (n % 7 + 3 * (policy == "contender")) / 10}
        for policy, quality in (("base", "weak"), ("contender", "strong"))
        for n in range(prompts)
    ]


@contextmanager
def labelling(path, *options):
    command = [sys.executable, "-m", "druthers", "label", path, "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stderr.readline())[0]
        finally:
            process.kill()


def grade_prompt(page, number):
    expect(page.locator("h1")).to_contain_text(f"Prompt {number} of")
    expect(page.locator(".current")).to_have_count(1)
    for text in page.locator("section pre").all_inner_texts():
        page.keyboard.press("5" if "strong" in text else "2")


def sheet_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def exported(rows, folder, **options):
    (sheet := folder / "peek.jsonl").unlink(missing_ok=True)
    druthers.label(rows, out=folder / "labels.jsonl", export=sheet, **options)
    return read(sheet)


def test_a_batch_from_the_keyboard_is_blind_and_decides_the_question(page, jsonl):
    path = jsonl(samples(), "judged.jsonl")
    with labelling(path) as (process, url):
        page.goto(url)
        assert not re.search("contender|judge|base", page.content())
        for number in range(1, 21):
            grade_prompt(page, number)
        expect(page.locator("h1")).to_contain_text("40 of 40 answers")
        page.keyboard.press("Enter")
        expect(page.locator("body")).to_contain_text("Ship. contender against base: +0.750")
        printed = json.loads(process.communicate(timeout=20)[0])
    labels = read(path.with_name("judged.labels.jsonl"))
    assert Counter((row["policy"], row["oracle_label"]) for row in labels) == {
        ("base", 0.25): 20,
        ("contender", 1): 20,
    }
    assert (printed["labelled"], printed["evaluation"]) == (40, druthers.evaluate(path).to_dict())


def test_a_kill_loses_no_label_and_a_grade_can_be_changed(page, jsonl):
    path = jsonl(samples(), "judged.jsonl")
    with labelling(path) as (process, url):
        page.goto(url)
        grade_prompt(page, 1)
        expect(page.locator(".current h2")).to_have_text("Answer 1")
        expect(page.locator("h1")).to_contain_text("Prompt 2")
        second = page.inner_text(".prompt")
        page.keyboard.press("ArrowLeft")
        expect(page.locator(".current h2")).to_have_text("Answer 2")
        page.keyboard.press("3")
        expect(page.locator("h1")).to_contain_text("Prompt 2")
        process.kill()
        process.wait()
        page.keyboard.press("1")
        expect(page.get_by_role("alert")).to_contain_text("was not saved")
    labels = [row["oracle_label"] for row in read(path.with_name("judged.labels.jsonl"))]
    assert (len(labels), labels[1]) == (2, 0.5)
    with labelling(path) as (_, url):
        page.goto(url)
        assert page.inner_text(".prompt") == second


def test_responses_stay_text(page, jsonl):
    with labelling(jsonl(samples(text=NASTY))) as (_, url):
        page.goto(url)
        assert page.locator("img").count() == 0
        assert [NASTY in text for text in page.locator("pre").all_text_contents()] == [True] * 3
        assert page.title() == "druthers: label"


def test_only_this_machines_own_page_can_read_or_post(page, jsonl):
    path = jsonl(samples(), "judged.jsonl")
    with labelling(path) as (process, url):
        listening = [
            each.laddr.ip for each in psutil.Process(process.pid).net_connections() if not each.raddr
        ]
        assert listening == ["127.0.0.1"]
        page.goto(url)
        address = urlsplit(url)
        post = f"label?id={page.locator('section').first.get_attribute('data-id')}&key=5"

        def status(method, route, **headers):
            connection = HTTPConnection(address.netloc)
            connection.request(method, route, headers=headers)
            return connection.getresponse().status

        assert status("GET", "/") == status("POST", f"/{post}") == 403
        assert status("GET", address.path, Host=f"rebound.example:{address.port}") == 403
        assert status("POST", address.path + post, Origin="https://other.example") == 403
        assert status("POST", address.path + post.replace("key=5", "key=9")) == 400
        page.goto("data:text/html,<form method=post></form>")  # another site, which knows the secret
        with page.expect_response(url + post) as reply:
            page.evaluate("url => { document.forms[0].action = url; document.forms[0].submit() }", url + post)
        assert reply.value.status == 403
        assert not path.with_name("judged.labels.jsonl").exists()
        assert status("POST", address.path + post, Origin=f"http://{address.netloc}") == 200


def test_a_sheet_goes_out_blind_and_comes_back_in_any_order(jsonl, tmp_path):
    folder, sheet = jsonl(samples(text="=1+1 "), "judged/all.jsonl").parent, tmp_path / "sheet.csv"
    assert druthers.label(folder, export=sheet, n=25).exported == 50
    assert "contender" not in sheet.read_text()
    rows = sheet_rows(sheet)
    assert {row["response"][:5] for row in rows} == {"'=1+1"}
    with pytest.raises(druthers.InputError, match="may hold labels"):
        druthers.label(folder, export=sheet)
    grades = {True: "0,9", False: "FALSE"}
    lines = [f"{row['answer_id']};{grades['strong' in row['response']]}" for row in rows[:-4]]
    sheet.write_text("\n".join(["Answer ID;Oracle Label", *sorted(lines), f"{rows[-1]['answer_id']};"]))
    for _ in range(2):  # collecting a sheet twice adds nothing
        result = druthers.label(folder, collect=sheet)
    assert (result.labelled, len(read(folder / "labels.jsonl"))) == (46, 46)
    assert result.evaluation == druthers.evaluate(folder)
    assert result.evaluation.comparisons[0].difference == pytest.approx(0.9)
    druthers.label(folder, export=tmp_path / "next.csv", n=2)
    assert sheet_rows(tmp_path / "next.csv") == rows[-4:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"oracle_label": 4}, "line 1: `oracle_label` is 4, outside 0-1"),
        ({"answer_id": "a0", "oracle_label": 1}, "line 1: no answer has the id 'a0'"),
        ({}, "no row has a label"),
    ],
)
def test_a_bad_sheet_is_refused_and_saves_nothing(jsonl, tmp_path, change, message):
    first, *rest = exported(samples(), tmp_path)
    with pytest.raises(druthers.InputError, match=message):
        druthers.label(samples(), out=tmp_path / "labels.jsonl", collect=jsonl([first | change, *rest]))
    assert not (tmp_path / "labels.jsonl").exists()


def test_labels_never_replace_the_samples(jsonl):
    with pytest.raises(druthers.InputError, match="would overwrite an input"):
        druthers.label(path := jsonl(samples()), out=path)


def test_labels_follow_the_users_field_names_and_show_one_wording_of_the_prompt(jsonl, tmp_path):
    rows = [
        {"arm": row["policy"], "prompt_id": row["prompt_id"], "text": row["response"], "judge_score": 0.5}
        | {
            "prompt": [
                {"role": "system", "content": row["policy"]},
                {"role": "user", "content": row["prompt"]},
            ]
        }
        for row in samples()
    ]
    path, field = jsonl(rows, "judged.jsonl"), "policy=arm,response=text"
    sheet = exported(path, tmp_path, field=field)
    assert {row["prompt"].partition("\n")[0] for row in sheet} == {"system: base"}
    druthers.label(path, field=field, collect=jsonl([row | {"oracle_label": 1} for row in sheet]))
    assert druthers.evaluate(path, field=field).policies["contender"].labels == 20


def test_prompts_sides_and_draws_are_picked_at_random(tmp_path):
    rows = [row | {"response": f"{row['response']} {draw}"} for row in samples(3000) for draw in "aaab"]
    texts = [row["response"].split() for row in exported(rows, tmp_path, n=600)]
    firsts, seconds = texts[::2], texts[1::2]
    assert all(one[1] == other[1] and one[0] != other[0] for one, other in zip(firsts, seconds, strict=True))
    assert stats.kstest([int(n) / 3000 for _, n, _ in firsts], "uniform").pvalue > 0.01
    assert stats.binomtest(sum(quality == "weak" for quality, _, _ in firsts), 600).pvalue > 0.01
    assert stats.binomtest(sum(draw == "b" for _, _, draw in texts), 1200, 0.25).pvalue > 0.01
    assert texts[:20] != [row["response"].split() for row in exported(rows, tmp_path, n=10, seed=1)]


@given(st.permutations(samples(12)), st.integers(1, 12))
def test_a_smaller_batch_is_the_start_of_a_larger_one_whatever_the_rows_order(tmp_path_factory, rows, n):
    folder = tmp_path_factory.mktemp("batch")
    assert exported(rows, folder, n=n) == exported(samples(12), folder, n=12)[: 2 * n]
