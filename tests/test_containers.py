"""Files as they are really saved, and as they really break."""

import gzip
import json
import tempfile
from pathlib import Path

import pytest
from exports import EXPORTS, Call
from helpers import drops, pairs, rewards, run
from hypothesis import given
from hypothesis import strategies as st
from synthetic import lab_runs, write_lines

import druthers
from druthers import processes
from druthers.datasets import gather, write
from druthers.readers.files import json_stream
from druthers.readers.files.shards import parts_of, read_part

GOOD, BAD = 'Café, "to go";\nnow\u2028👍', "b"
ROWS = [run(GOOD, 8.5), run(BAD, 2)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CELL = '"' + GOOD.replace('"', '""') + '"'
SAVED = {
    "windows.jsonl": "\r\n\r\n".join(LINES).encode("utf-8-sig"),
    "powershell.jsonl": "\r\n".join(LINES).encode("utf-16"),
    "old-mac.jsonl": "\r".join(LINES).encode(),
    "joined.jsonl": "\ufeff".join(LINES).encode(),
    "commas.jsonl": ",\n".join(LINES).encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"count": 2, "runs": ROWS}, indent="\t").encode(),
    "misnamed.txt": gzip.compress("\n".join(LINES).encode()),
    "excel.csv": f"prompt,response,score\nQ,{CELL},8.5\nQ,b,2\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "european.csv": f"sep=;\nRuns, May;;\n;;\n Prompt ;RESPONSE;Score\nQ;{CELL};8,5\n;;\nQ;b;2\n".encode(),
    "unicode-text.txt": f"prompt\tresponse\tscore\t\nQ\t{CELL}\t85%\t\nQ\tb\t20%\t\n".encode("utf-16"),
    "indexed.csv.gz": gzip.compress(
        f",prompt,response,score,error\n0,Q,{CELL},8.5,\n1,Q,b,2,False\n".encode()
    ),
    "typed.csv": f"prompt, response, score\nQ, {CELL}, ８．５\nQ, b, 2\n".encode(),
    "pasted.json": f"```json\n// runs\n{json.dumps(ROWS, indent=2)}\n```\n".encode(),
    "twice.csv": f"prompt,response,score\nQ,{CELL},8.5\nprompt,response,score\nQ,b,2".encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_differently_a_log_gives_the_same_datasets(name, tmp_path, out):
    (tmp_path / name).write_bytes(SAVED[name])
    druthers.build(tmp_path / name, out=out)
    assert (rewards(out), drops(out)) == ({GOOD: 8.5, BAD: 2}, [])


FIRST, LAST = (json.dumps(run(text, score)) for text, score in (("a", 9), ("b", 2)))
LONG = json.dumps(run("a" * 600, 9))


@pytest.mark.parametrize(
    ("name", "content", "dropped"),
    [
        ("l.jsonl", f'{FIRST}\n{{"prompt": "Q", "resp\n{LAST}\n'.encode(), (2, "unreadable_row")),
        ("l.jsonl", f'sponse": "x"}}\n{FIRST}\n{LAST}\n'.encode(), (1, "unreadable_row")),
        ("l.jsonl", f"{FIRST}\n[1]\n{LAST}\n".encode(), (2, "unreadable_row")),
        ("l.jsonl", f"{LONG}\n{LONG.replace('aaa', 'aé')}\n{LAST}\n".encode("cp1252"), (2, "unreadable_row")),
        ("l.jsonl", f'{FIRST}\n{LAST}\n{{"prompt": "é'.encode()[:-1], (3, "torn_line")),
        ("l.jsonl.gz", gzip.compress(f"{FIRST}\n{LAST}\n".encode())[:-6], (3, "torn_line")),
        ("l.json", f"[\n {FIRST},\n {{broken}},\n {LAST}\n]".encode(), (3, "unreadable_row")),
        ("l.json", f'[\n {FIRST},\n {LAST},\n {{"prompt": "Q'.encode(), (4, "torn_line")),
        ("l.csv", b"prompt,response,score\nQ,a,9\nQ,one, two,5\nQ,b,2\n", (3, "unreadable_row")),
        ("l.csv", b'prompt,response,score\nQ,a,9\nQ,b,2\nQ,"cut', (4, "unreadable_row")),
    ],
)
def test_a_broken_row_is_dropped_and_reported(name, content, dropped, tmp_path, out, capsys):
    (tmp_path / name).write_bytes(content)
    druthers.build(tmp_path / name, out=out, no_clean=True)
    assert (sorted(rewards(out).values()), drops(out)) == ([2, 9], [dropped])
    assert f"line {dropped[0]}: skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("l.csv", "prompt,response,score\nQ,café,9\n".encode("cp1252"), "not valid UTF-8.*CSV UTF-8"),
        ("l.csv", b"prompt,response,score,score\nQ,a,9,1\n", "two columns are named `score`"),
        ("l.json", f"[{FIRST}, {{broken}}, {LAST}]".encode(), "line 1: not valid JSON"),
        ("l.xlsx", b"PK\x03\x04" + bytes(50), "ZIP file is damaged"),
        ("l.parquet", b"PAR1" + bytes(50), "Parquet file is damaged"),
        ("l.jsonl.gz", b"\x1f\x8b" + bytes(50), "compressed data is damaged"),
        ("l.jsonl", f'{FIRST}\n{{"a": {"[" * 100_000}\n'.encode(), "line 2: the JSON is nested too deeply"),
        (
            "l.jsonl.gz",
            gzip.compress(FIRST.encode() + b"\n" + b"x" * 2**27, 1),
            "line 2: the line is over 64 MiB",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_trusted_is_refused_with_the_cause(name, content, message, tmp_path, out):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(druthers.InputError, match=message):
        druthers.build(tmp_path / name, out=out)
    assert not out.exists()


def test_the_stated_nesting_and_half_an_emoji_are_read(jsonl, out):
    deep = f'{FIRST[:-1]}, "trace": {"[" * 499}{"]" * 499}}}'
    druthers.build(jsonl([deep, run("cut \ud83d", 2)]), out=out)
    assert pairs(out) == [("a", "cut \ufffd")]


@given(st.lists(st.text("ab\n", max_size=9), min_size=1, max_size=9), st.integers(1, 40))
def test_parts_of_any_size_hold_each_line_once(texts, size):
    with tempfile.TemporaryDirectory() as folder:
        path = write_lines(Path(folder, "rows.jsonl"), ({"t": text} for text in texts))
        assert [row["t"] for part in parts_of(path, size) for _, row in read_part(part)] == texts


@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.integers() | st.booleans())),
    st.integers(1, 30),
)
def test_an_array_reads_the_same_wherever_its_blocks_end(rows, block):
    class Trickle:
        text = json.dumps(rows, indent=1)

        def read(self, size):
            taken, self.text = self.text[:block], self.text[block:]
            return taken

    assert [row for _, row in json_stream.read_values(Trickle())] == rows


@pytest.mark.parametrize("name", ["Parquet", "Inspect .eval", "LangSmith", "lab"])
def test_several_processes_write_what_one_does(name, tmp_path, monkeypatch):
    (logs := tmp_path / "logs").mkdir()
    if name == "lab":
        with write_lines(logs / "runs.jsonl", lab_runs(400, paragraphs=2)).open("a") as file:
            file.write("\n{broken\n")
    else:
        EXPORTS[name](
            logs, [Call(f"c{n}", "S", f"Q{n % 900}", f"answer {n % 1800}", n % 11 / 10) for n in range(2500)]
        )
    built = []
    for folder in (tmp_path / "alone", tmp_path / "shared"):
        druthers.build(logs, out=folder)
        built.append({path.relative_to(folder): path.read_bytes() for path in folder.glob("**/*.*")})
        monkeypatch.setattr(gather, "PART_BYTES", 5_000)
        monkeypatch.setattr(write, "BATCH_BYTES", 20_000)
        for module in (gather, write):
            monkeypatch.setattr(module, "processes_for", lambda size: 3)
    assert built[0] == built[1]
    assert built[0][Path("dropped.jsonl")]


def test_a_full_disk_in_one_process_stops_them_all():
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(OSError, match="No space"):
        processes.write_in_order(lambda n: [b"x"], 50, [full], 3)


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "user", "[{", "LLM", "text"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "0", "id"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    "name",
    [
        "JSONL",
        "chat",
        "OTel GenAI",
        "OpenInference",
        "Langfuse",
        "LangSmith",
        "OpenAI batch",
        "promptfoo",
        "Inspect .json",
    ],
)
@given(data=st.data())
def test_any_value_in_any_field_is_read_or_refused_without_a_crash(name, data):
    with tempfile.TemporaryDirectory() as folder:
        EXPORTS[name](Path(folder), [Call("1", "S", "Q", "a", 0.9), Call("2", "S", "Q", "b", 0.1)])
        rows = [
            row for path in sorted(Path(folder).iterdir()) for _, row in read_part(*parts_of(path, 10**9))
        ]
        holder = rows
        while True:
            key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
            if (
                not (holder[key] and isinstance(holder[key], list | dict))
                or data.draw(st.integers(0, 4)) == 4
            ):
                break
            holder = holder[key]
        holder[key] = data.draw(JSON_VALUES)
        try:
            result = druthers.build(write_lines(Path(folder, "changed.jsonl"), rows), out=Path(folder, "out"))
        except druthers.InputError as error:
            assert error.cause and error.remedy
        else:
            assert result.rows["train"]["reward"] == len(
                Path(folder, "out/reward.jsonl").read_bytes().splitlines()
            )


@pytest.mark.parametrize("name", ["Inspect .json", "promptfoo", "OpenInference"])
def test_a_large_document_read_record_by_record_gives_the_same(name, tmp_path, out, monkeypatch):
    (logs := tmp_path / "logs").mkdir()
    EXPORTS[name](logs, [Call(f"c{n}", "S", f"Q{n % 9}", f"answer {n}", n % 11 / 10) for n in range(60)])
    whole = druthers.build(logs, out=out).to_dict(), rewards(out)
    monkeypatch.setattr(json_stream, "BLOCK", 1_000)
    assert (druthers.build(logs, out=out).to_dict(), rewards(out)) == whole
    document = max(logs.glob("*.json"))
    assert len(list(read_part(*parts_of(document, 10**9)))) == 60
