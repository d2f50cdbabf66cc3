"""A mock Hugging Face Hub on 127.0.0.1, with the endpoints that `datasets` uses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40
API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
FILE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class HubHandler(BaseHTTPRequestHandler):
    commit = COMMIT

    def find_repository(self, name, revision):
        """`OWNER/NAME@HASH` is a later commit, and the last in sorted order is the head."""
        later_commits = sorted(self.server.root.glob(f"{name}@*"))
        if revision == COMMIT or not later_commits:
            return self.server.root / name
        self.commit = later_commits[-1].name.partition("@")[2]
        return later_commits[-1]

    def do_GET(self):
        url = urlsplit(self.path)
        if match := FILE.fullmatch(url.path):
            file = self.find_repository(match[1], match[2]) / unquote(match[3])
            return self.send_body(file.read_bytes() if file.is_file() else None)
        match = API.fullmatch(url.path)
        if not match or not (repository := self.find_repository(match[1], match[3])).is_dir():
            return self.send_body(None, "RepoNotFound")
        if match[2] == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            paths = [repository / path for path in form["paths"]]
        elif match[2] == "tree":
            directory = repository / unquote(match[4])
            if not directory.is_dir():
                return self.send_body(None)
            paths = directory.glob("**/*" if "recursive=true" in url.query.lower() else "*")
        else:
            names = [path.relative_to(repository) for path in repository.rglob("*.*")]
            siblings = [{"rfilename": str(name)} for name in names]
            metadata = {"id": match[1], "sha": self.commit, "siblings": siblings}
            return self.send_body(json.dumps(metadata).encode())
        entries = [
            {"type": "file" if path.is_file() else "directory", "oid": COMMIT}
            | {"path": str(path.relative_to(repository)), "size": path.stat().st_size}
            for path in paths
            if path.exists()
        ]
        return self.send_body(json.dumps(entries).encode())

    do_HEAD = do_POST = do_GET

    def send_body(self, body, error_code="EntryNotFound"):
        self.send_response(404 if body is None else 200)
        headers = {"Content-Length": len(body or b""), "X-Repo-Commit": self.commit}
        headers |= (
            {"ETag": hashlib.sha1(body).hexdigest()} if body else {"X-Error-Code": error_code}
        )
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(root):
    """Each `OWNER/NAME` under `root` is a data set. Yields the environment that points at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(root / "home"),
                "HF_HUB_CACHE": str(root / "home/hub"),
            }
        finally:
            server.shutdown()
