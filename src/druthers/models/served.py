"""A model behind an OpenAI-compatible server, named as `MODEL@URL`."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Lock
from typing import Any
from urllib.parse import urlsplit

from druthers.errors import InputError
from druthers.records import Missing, Row, Usage

# A service's key goes to that service alone. Any other server gets the last one, if it is set.
SERVICE_KEYS = {
    "api.fireworks.ai": "FIREWORKS_API_KEY",
    "api.together.ai": "TOGETHER_API_KEY",
    "api.together.xyz": "TOGETHER_API_KEY",
    "api.openai.com": "OPENAI_API_KEY",
}
OTHER_KEY = "DRUTHERS_API_KEY"
PLAIN_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
RETRIES, TIMEOUT_SECONDS = 6, 300
OUTAGE, FAILURES_IN_AN_OUTAGE = ("server_error", "timeout", "rate_limit"), 16  # in a row, each after retries
SHORTEST_SECRET = 7  # a shorter key is a placeholder, and may well be a word of an answer
TOKEN_COUNTS = ("prompt_tokens", "prompt_eval_count"), ("completion_tokens", "eval_count")
_SERVED = re.compile(r"(?:(.*?)@)?(https?://.*)", re.IGNORECASE)


class CallFailed(Exception):
    """One request has no answer, though others may. `said` is all that the server gave as its reason."""

    def __init__(self, cause: str, detail: str, said: str = "") -> None:
        super().__init__(detail)
        self.cause, self.said = cause, said


def is_served(model: str) -> bool:
    return bool(_SERVED.fullmatch(model))


def key_variable(url: str) -> str:
    address = urlsplit(url)
    return SERVICE_KEYS.get(address.hostname or "", OTHER_KEY) if address.scheme == "https" else OTHER_KEY


class Server:
    def __init__(self, model: str, concurrency: int) -> None:
        import openai

        match = _SERVED.fullmatch(model)
        if not (match and match[1]) or not re.fullmatch(r"\w+://[^/@\s]+(/[^@?\s]*)?", match[2]):
            remedy = f"Give MODEL@URL, such as NAME@http://localhost:8000/v1, with any key in {OTHER_KEY}"
            raise InputError("--model", "this is not a model's name and a plain address", remedy)
        self.name, self.url = match[1], match[2].rstrip("/")
        self._key = os.environ.get(key_variable(self.url), "").strip()
        self.usage, self._concurrency, self._lock = Usage(), concurrency, Lock()
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key="unused",
            timeout=TIMEOUT_SECONDS,
            http_client=openai.DefaultHttpxClient(
                event_hooks={"request": [self._sign], "response": [_forbid_useless_retry]},
                follow_redirects=False,
            ),
        )

    def close(self) -> None:
        self._client.close()

    def _sign(self, request: Any) -> None:
        """The client adds whatever the environment holds for OpenAI, which is not this server's to see."""
        for name in set(request.headers) - PLAIN_HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= SHORTEST_SECRET else text

    def post(self, path: str, body: Row, retries: int | None = None, at_root: bool = False) -> Any:
        """The reply's JSON. The client waits and retries where that can help, as the server asks it to."""
        client = self._client.with_options(max_retries=RETRIES if retries is None else retries)
        body = {"model": self.name, **body}
        reply = self._checked(lambda: client.post(self._address(path, at_root), body=body, cast_to=object))
        if isinstance(reply, dict):
            counts = reply["usage"] if isinstance(reply.get("usage"), dict) else reply
            with self._lock:
                self.usage.add(
                    *(int(counts.get(one) or counts.get(other) or 0) for one, other in TOKEN_COUNTS)
                )
        return reply

    def look(self, path: str, at_root: bool = False) -> Any:
        """What a server of the user's own says of itself at `path`, if anything."""
        import openai

        if key_variable(self.url) != OTHER_KEY:
            return None
        try:
            return self._client.get(self._address(path, at_root), cast_to=object)
        except openai.APIStatusError, ValueError:
            return None
        except openai.APIConnectionError:
            raise self._unreachable() from None

    def each[Job](self, call: Callable[[Job], Any], jobs: Mapping[str, Job]) -> Iterator[tuple[str, Any]]:
        """Results as they arrive. After a fault that stops the run, those under way are still given."""
        done: SimpleQueue[tuple[str, Future[Any]]] = SimpleQueue()
        pool, waiting = ThreadPoolExecutor(self._concurrency), iter(jobs.items())
        fault, in_a_row = None, 0

        def start_one() -> bool:
            if item := next(waiting, None):
                pool.submit(call, item[1]).add_done_callback(lambda future: done.put((item[0], future)))
            return bool(item)

        try:
            running = sum(start_one() for _ in range(self._concurrency))
            while running:
                key, future = done.get()
                running, error = running - 1, future.exception()
                if error is None or isinstance(error, CallFailed):
                    in_a_row = in_a_row + 1 if error and error.cause in OUTAGE else 0
                    yield key, Missing(error.cause, str(error)) if error else future.result()
                else:
                    fault = fault or error
                if in_a_row >= FAILURES_IN_AN_OUTAGE:
                    remedy = "Wait, or lower --concurrency, then run the command again to resume"
                    fault = fault or InputError(
                        self.url, f"{in_a_row} calls in a row failed ({error})", remedy
                    )
                running += not fault and start_one()
        finally:
            pool.shutdown(wait=False)
        if fault:
            raise fault

    def _address(self, path: str, at_root: bool) -> str:
        return (self.url.removesuffix("/v1") if at_root else self.url) + path

    def _checked(self, request: Callable[[], Any]) -> Any:
        import openai

        try:
            return request()
        except openai.APIStatusError as error:
            status = 402 if error.code == "insufficient_quota" else error.status_code
            said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            detail = f"the server answered {error.status_code} ({self.without_key(str(said)):.200})"
            remedy = {
                401: f"Put a valid key in {key_variable(self.url)}",
                402: "Add credit, then run the command again to resume",
                403: f"Put a key that may use {self.name} in {key_variable(self.url)}",
                404: "Check the model's name, and that the address ends as the API's does, often in /v1",
            }.get(status)
            if remedy:
                raise InputError(self.url, detail, remedy) from None
            cause = {408: "timeout", 429: "rate_limit"}.get(status, "rejected" if status < 500 else OUTAGE[0])
            raise CallFailed(cause, detail, str(error.body)) from None
        except openai.APITimeoutError:
            raise CallFailed("timeout", f"no reply in {TIMEOUT_SECONDS} s") from None
        except openai.APIConnectionError:
            raise self._unreachable() from None
        except ValueError:
            raise CallFailed("unreadable", "the reply is not JSON") from None

    def _unreachable(self) -> InputError:
        remedy = "Check the address and that it runs, then run the command again to resume"
        return InputError(self.url, "the server cannot be reached", remedy)


def _forbid_useless_retry(response: Any) -> None:
    """The client would take an exhausted quota for a rate limit, and "not implemented" for an outage."""
    status = response.status_code
    if status == 501 or (status == 429 and b"insufficient_quota" in response.read()):
        response.headers["x-should-retry"] = "false"
