"""The labelling page, served to this machine alone.

Its address holds a secret, so another site can neither read it nor post to it, and a request that names
another host or origin is refused even with the secret.
"""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from druthers.errors import InputError
from druthers.evaluation.label_file import Item, Labels
from druthers.report.pages import render

GRADES = {
    "1": (0.0, "useless"),
    "2": (0.25, "poor"),
    "3": (0.5, "fair"),
    "4": (0.75, "good"),
    "5": (1.0, "excellent"),
}


class LabellingServer(ThreadingHTTPServer):
    """`conclude` gives the lines of the last page."""

    def __init__(
        self, prompts: Sequence[Sequence[Item]], file: Labels, conclude: Callable[[], list[str]], port: int
    ) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError("--port", f"{port} cannot be used ({error.strerror})", "Give another") from None
        self.prompts, self.file, self.conclude, self.lock = prompts, file, conclude, Lock()
        self.items = {item.id: item for items in prompts for item in items}
        self.root = f"/{secrets.token_urlsafe(16)}/"
        self.url = f"http://127.0.0.1:{self.server_port}{self.root}"

    def run(self) -> None:
        """Until the rater finishes, or presses Ctrl-C."""
        with self, suppress(KeyboardInterrupt):
            self.serve_forever(poll_interval=0.05)
        with self.lock:  # a save may be under way
            pass


class _Handler(BaseHTTPRequestHandler):
    server: LabellingServer

    def do_GET(self) -> None:
        if (route := self._route()) is None:
            return
        prompts, given = self.server.prompts, self.server.file.given
        waiting = (n for n, items in enumerate(prompts) if any(item.id not in given for item in items))
        at = {str(n): n for n in range(len(prompts) + 1)} | {"": next(waiting, len(prompts))}
        if route not in at:
            return self.send_error(HTTPStatus.NOT_FOUND)
        items = prompts[at[route]] if at[route] < len(prompts) else ()
        self._page(items=items, at=at[route], total=len(prompts), given=given, answers=len(self.server.items))

    def do_POST(self) -> None:
        if (route := self._route()) is None:
            return
        query = dict(parse_qsl(urlsplit(self.path).query))
        with self.server.lock:
            if route == "finish":
                try:
                    return self._page(lines=self.server.conclude())
                finally:
                    self.server.shutdown()
            item, grade = self.server.items.get(query.get("id", "")), GRADES.get(query.get("key", ""))
            if route != "label" or item is None or grade is None:
                return self.send_error(HTTPStatus.BAD_REQUEST)
            try:
                self.server.file.save({item: grade[0]})
            except (OSError, InputError) as error:
                return self._reply(HTTPStatus.INTERNAL_SERVER_ERROR, "text/plain", str(error))
        self._reply(HTTPStatus.OK, "text/plain", "saved")

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are no news, and their paths hold the secret."""

    def _route(self) -> str | None:
        """The path after the secret, or None when the request has been refused."""
        host, path, root = self.headers.get("Host", ""), urlsplit(self.path).path, self.server.root
        local = host.rpartition(":")[0] in ("127.0.0.1", "localhost")  # at any port, for tunnels
        own_origin = self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        if local and own_origin and secrets.compare_digest(path[: len(root)].encode(), root.encode()):
            return path.removeprefix(root)
        self.send_error(HTTPStatus.FORBIDDEN, explain="Open the address that druthers printed")
        return None

    def _page(self, **values: object) -> None:
        nonce = secrets.token_urlsafe(16)
        policy = (
            f"default-src 'none'; style-src 'unsafe-inline'; script-src 'nonce-{nonce}'; connect-src 'self'; "
            "form-action 'self'"
        )
        page = render("labelling.html", grades=GRADES, nonce=nonce, policy=policy, **values)
        self._reply(HTTPStatus.OK, "text/html", page)

    def _reply(self, status: HTTPStatus, kind: str, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body := text.encode())))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Frame-Options", "DENY")
        self.end_headers()
        self.wfile.write(body)
