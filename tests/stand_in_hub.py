"""As much of the Hub's HTTP interface as an upload uses, on loopback."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "stand-in-token"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.options = {"endpoint": self.endpoint, "token": TOKEN}
        self.created = {}
        """The request that made each repository."""
        self.files = {}
        """By repository and branch, then by name."""
        self.commits = []
        self.refuses_commits = False
        self.refusal = None
        """A status and an error code, with which to answer every request."""

    def answer(self, parts, body):
        match parts:
            case ["api", "validate-yaml"]:
                return 200, {}
            case ["api", "repos", "create"]:
                request = json.loads(body)
                repo = f"{request.get('organization') or 'me'}/{request['name']}"
                self.created.setdefault(repo, request)
                self.files.setdefault((repo, "main"), {".gitattributes": b""})
                return 200, {"url": f"{self.endpoint}/{repo}"}
            case ["api", "models", owner, name]:
                request = self.created[f"{owner}/{name}"]
                is_private = bool(request.get("private")) or request.get("visibility") == "private"
                return 200, {"id": f"{owner}/{name}", "private": is_private}
            case ["api", "models", owner, name, action, branch]:
                return self._in_repo(f"{owner}/{name}", action, branch, body)
        return 404, {"error": "Not found"}

    def _in_repo(self, repo, action, branch, body):
        if action == "branch":
            self.files.setdefault((repo, branch), dict(self.files[repo, "main"]))
            return 200, {}
        if (files := self.files.get((repo, branch))) is None:
            return 404, {"error": "No such revision"}
        if action == "tree":
            return 200, [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
        if self.refuses_commits:
            return 400, {"error": "Storage limit reached"}
        header, *changes = map(json.loads, body.splitlines())
        for change in changes:
            if change["key"] == "deletedFile":
                del files[change["value"]["path"]]
            else:
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
        self.commits.append(header["value"]["summary"])
        return 200, {"commitUrl": f"{self.endpoint}/{repo}/commit/{'1' * 40}", "commitOid": "1" * 40}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = [unquote(part) for part in urlsplit(self.path).path.strip("/").split("/")]
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        status, answer = self.server.answer(parts, body) if is_known else (401, {"error": "Invalid credentials"})
        content = json.dumps(answer).encode()
        status, code = self.server.refusal or (status, "")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *args):
        pass


@contextmanager
def running_hub():
    with Hub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
