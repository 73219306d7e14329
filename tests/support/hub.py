"""A stand-in for the Hugging Face Hub on loopback. It serves a folder, and refuses the way the real one does."""

import hashlib
import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_FILE = re.compile(r"/(?P<name>.+?)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_API = re.compile(r"/api/(?:models/)?(?P<name>(?:datasets/)?[^/]+/[^/]+)(?:/(?P<call>[\w-]+)/(?P<revision>[^/]+).*)?")


def push(root, name, folder, branch="main"):
    """Makes a commit of the files in `folder`, and returns it. A data set's name begins with `datasets/`."""
    repository = root / name
    commit = hashlib.sha1(f"{name} {len(list(repository.glob('*')))}".encode()).hexdigest()
    shutil.copytree(folder, repository / commit)
    (repository / branch).unlink(missing_ok=True)
    (repository / branch).symlink_to(commit)
    return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        path = unquote(urlsplit(self.path).path)
        asked = (_API.fullmatch(path) or _FILE.fullmatch(path)).groupdict()
        name, call = asked["name"], asked.get("call")
        folder = (self.server.root / name / (asked["revision"] or "main")).resolve()
        if name.endswith("/gated") and asked.get("file") not in (None, "README.md"):
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        if name.endswith("/forbidden"):
            return self._send(403, {"X-Error-Message": "This token may not read it"})
        if not (self.server.root / name).is_dir():  # it does not tell a private one from one that does not exist
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        if not folder.is_dir():
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if "file" in asked:
            return self._send_file(folder, asked["file"])
        files = [
            {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": _checksum(file)}
            for file in sorted(folder.iterdir())
        ]
        if call == "tree" and path.rstrip("/").rpartition("/")[2] != asked["revision"]:
            return self._send(404, {"X-Error-Code": "EntryNotFound"})  # there are no folders
        if call == "paths-info":
            files = [file for file in files if file["path"] in parse_qs(body).get("paths", [])]
        info = {"id": name, "sha": folder.name, "siblings": [{"rfilename": file["path"]} for file in files]}
        self._send(200, {}, json.dumps(files if call in ("tree", "paths-info") else info).encode())

    do_HEAD = do_POST = do_GET

    def _send_file(self, folder, name):
        if not (file := folder / name).is_file():
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": folder.name})
        self._send(200, {"X-Repo-Commit": folder.name, "ETag": _checksum(file)}, file.read_bytes())

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *arguments):
        pass


def _checksum(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@contextmanager
def running_hub(root):
    """Yields the value for HF_ENDPOINT. Repositories called `gated` and `forbidden` refuse their files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
