"""A stand-in Hugging Face Hub on loopback, and a process that asks it through the real Hub client."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.cases import ROOT

TOKEN = "hf_accepted"

# The Hub's client reads its settings on import, so it needs a process of its own.
_CLIENT = """
import json, logging, os, sys
from logging.handlers import BufferingHandler
from pathlib import Path
from evenstep_policy.checkpoint import hub, open_checkpoint, outline_checkpoint
from evenstep_policy.errors import CheckpointError
from evenstep_policy.pi05.tokenizer import Tokenizer

calls = {
    "outlined": lambda source: outline_checkpoint(source)[0].model_name,
    "pi05 tokens": lambda source, text: Tokenizer(open_checkpoint(source).tokenizer, 400).encode(text),
    "open": lambda *arguments: str(open_checkpoint(*arguments).folder),
    "outline": hub.outline,
    "part": lambda repository, folder, part: hub.download_part(repository, Path(folder), part),
    "token": lambda token: os.environ.update(HF_TOKEN=token),
}
logging.getLogger("evenstep_policy").addHandler(log := BufferingHandler(1000))
for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
        outcome = {"value": calls[name](*arguments)}
    except CheckpointError as error:
        outcome = {"error": str(error)}
    print(json.dumps(outcome | {"warnings": [each.getMessage() for each in log.buffer]}, default=str), flush=True)
    log.flush()
"""


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)  # {commit: {path: bytes}}
    refs: dict = field(default_factory=dict)
    downloads: list = field(default_factory=list)
    sizes: dict = field(default_factory=dict)  # listed in place of the true ones
    gated: bool = False
    fault: str | None = None  # silent, portal, busy or forbidden
    fault_at: str = ""  # only requests whose path holds this meet the fault

    def push(self, files, ref="main"):
        commit = _digest(repr(sorted((name, _digest(data)) for name, data in files.items())).encode())
        self.commits[commit], self.refs[ref] = files, commit
        return commit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.holding, self._closing = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def hold(self):
        self.holding.set()
        self._closing.wait()

    def __exit__(self, *_):
        self._closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        path = re.sub("^/(api/models|api/datasets|datasets)", "", path).strip("/")
        owner, name, verb, revision, file = [*path.split("/", 4), "", "", "", ""][:5]
        if (repository := self.server.repositories.get(f"{owner}/{name}")) is None:
            return self._reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if repository.fault and repository.fault_at in path:
            return self._fail(repository.fault)
        commit = repository.refs.get(revision or "main", revision)
        if (files := repository.commits.get(commit)) is None:
            self._reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif verb == "tree":
            sizes = {key: len(data) for key, data in files.items()} | repository.sizes
            tree = [{"type": "file", "path": key, "size": sizes[key], "oid": _digest(files[key])} for key in files]
            self._reply(200, json.dumps(tree).encode())
        elif verb != "resolve":
            self._reply(200, json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode())
        elif repository.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            if self.command == "GET":
                repository.downloads.append(file)
            self._reply(200, files[file], {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[file])}"'})

    do_HEAD = do_GET

    def _fail(self, fault):
        if fault == "silent":
            self.server.hold()
        elif fault == "portal":
            self._reply(200, b"<html>Sign in to use this network</html>", {"Content-Type": "text/html"})
        else:
            self._reply({"busy": 503, "forbidden": 403}[fault], b"")

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@dataclass
class Outcome:
    warnings: list
    value: object = None
    error: str | None = None


@dataclass
class Client:
    process: subprocess.Popen

    def send(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)

    def __call__(self, *call):
        self.send(*call)
        return Outcome(**json.loads(self.process.stdout.readline()))


@contextmanager
def hub_client(url, home, **variables):
    """Its own timeouts never fire. It inherits only the path: a proxy, token or cache of the user's plays no part."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(ROOT / "policy")}
    environment |= {"HF_ENDPOINT": url, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment |= {"HF_HUB_ETAG_TIMEOUT": "86400", "HF_HUB_DOWNLOAD_TIMEOUT": "86400", **variables}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _CLIENT], env=environment, cwd=home, **pipes) as process:
        try:
            yield Client(process)
        finally:
            process.kill()
