"""A stand-in for a chat server, which answers as a test tells it to."""

import json
import re
import time

from stand_in import JsonHandler, StandIn


def completion(content, finish_reason="stop", prompt_tokens=1000, **message):
    text = content if content is None or isinstance(content, str) else json.dumps(content)
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 7}}, {}


def failure(status, wait_ms=1, **error):
    return status, {"error": {"message": "no", **error}}, {"retry-after-ms": str(wait_ms)}


def material(request):
    """The texts that a judge's question holds, by name."""
    found = re.findall(r"<(\w+) (\w{8})>\n(.*?)\n</\1 \2>", request["messages"][-1]["content"], re.DOTALL)
    return {name: text for name, _, text in found}


def grades(request, grade, feedback="Be better."):
    names = request["response_format"]["json_schema"]["schema"]["required"]
    return completion(dict.fromkeys(names, grade) | {"feedback": feedback})


def by_length(request):
    """Grades an answer with its length, and prefers the longer of two."""
    texts = material(request)
    if "answer" in texts:
        return grades(request, min(len(texts["answer"]), 10))
    lead = len(texts["answer_A"]) - len(texts["answer_B"])
    return completion({"feedback": "", "winner": "A" if lead > 0 else "B" if lead else "tie"})


class ChatServer(StandIn):
    """`answer(request)` returns a status, a body and headers."""

    def __init__(self, answer=by_length, latency=0):
        super().__init__(Handler)
        self.answer, self.latency, self.requests, self.pages = answer, latency, [], {}
        self.name = f"critic@{self.url}/v1"


class Handler(JsonHandler):
    def do_GET(self):
        self.send(200 if self.path in self.server.pages else 404, self.server.pages.get(self.path, {}))

    def do_POST(self):
        request = json.loads(self.body())
        self.server.requests.append(request | {"headers": dict(self.headers), "time": time.monotonic()})
        time.sleep(self.server.latency)
        self.send(*self.server.answer(request))
