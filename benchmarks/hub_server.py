"""A stand-in for the Hub's upload API."""

import base64
import json

from stand_in import JsonHandler, StandIn

TOKEN = "hf_standin"


class Hub(StandIn):
    def __init__(self):
        super().__init__(Handler)
        self.repo = {}


class Handler(JsonHandler):
    def do_GET(self):
        repo = self.server.repo
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if "/tree/" in self.path:
            return self.reply(
                [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in repo["files"]]
            )
        return self.reply({"id": "team/pairs", "private": repo["private"], "sha": "0" * 40})

    def do_POST(self):
        body, repo = self.body(), self.server.repo
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            asked, existed = json.loads(body), bool(repo)
            if not existed:
                repo.update(
                    private=asked.get("visibility") == "private" or asked.get("private"),
                    type=asked.get("type"),
                    files={},
                )
            prefix = "datasets/" if asked.get("type") == "dataset" else ""
            return self.reply({"url": f"{self.server.url}/{prefix}team/pairs"}, 409 if existed else 200)
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.reply(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files
                    ]
                }
            )
        if "/commit/" in self.path:
            for change in map(json.loads, body.splitlines()):
                if change["key"] == "file":
                    repo["files"][change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                elif change["key"] == "deletedFile":
                    del repo["files"][change["value"]["path"]]
            return self.reply({"commitUrl": f"{self.server.url}/team/pairs/commit/0", "commitOid": "0" * 40})
        return self.reply({})

    def reply(self, value, status=200):
        self.send(status, value)
