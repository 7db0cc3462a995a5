"""How near `druthers judge` comes to the rate that its concurrency allows, on a server of fixed latency.

    python benchmarks/judge_speed.py

The time is the whole process's, start-up included, and the server shares the machine.
"""

import argparse
import tempfile
from pathlib import Path

from chat_server import ChatServer
from racing import seconds_of

from druthers.files import write_jsonl

FROM_PYTHON = (
    "import druthers, sys; druthers.judge(sys.argv[1], judge=sys.argv[2], out=sys.argv[3], concurrency={})"
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--latency", type=float, default=0.5)
    parser.add_argument("--calls-each", type=int, default=60, help="for each of the concurrent requests")
    parser.add_argument("--concurrency", nargs="+", type=int, default=[8, 64])
    given = parser.parse_args()
    for concurrency in given.concurrency:
        for interface in ("command", "Python"):
            with ChatServer(latency=given.latency) as server, tempfile.TemporaryDirectory() as folder:
                rows, out, count = (
                    Path(folder, "rows.jsonl"),
                    Path(folder, "out.jsonl"),
                    concurrency * given.calls_each,
                )
                write_jsonl(
                    rows, ({"prompt": f"Question {n}", "response": "word " * 300} for n in range(count))
                )
                seconds = seconds_of(
                    [
                        "-m",
                        "druthers",
                        "judge",
                        rows,
                        "--judge",
                        server.name,
                        "--out",
                        out,
                        "--concurrency",
                        concurrency,
                    ]
                    if interface == "command"
                    else ["-c", FROM_PYTHON.format(concurrency), rows, server.name, out]
                )
                assert len(server.requests) == count
                busy = server.requests[-1]["time"] - server.requests[0]["time"] + given.latency
            ideal = given.calls_each * given.latency
            print(
                f"{concurrency:3} at once, {interface:8}{count:6,} calls: "
                f"{ideal / seconds:.1%}, or {ideal / busy:.1%} once started"
            )
