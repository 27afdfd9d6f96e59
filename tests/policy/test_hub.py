"""Downloads with the real Hub client, from a stand-in Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.cases import ROOT, TINY_EDGE

COMMIT = "a1" * 20
FILES = {path.relative_to(TINY_EDGE).as_posix(): path.read_bytes() for path in TINY_EDGE.rglob("*") if path.is_file()}
PARTS = ("transformer/", "vae/", "text_tokenizer/", "scheduler/", "checkpoint.json")
NEEDED = {name for name in FILES if name.startswith(PARTS)}
FILES |= dict.fromkeys(["vision_encoder/model.safetensors", "transformer/cosmos_framework_model.safetensors"], b"big")
REPOSITORIES = {"lab/policy": FILES, "lab/other": {"config.json": b"{}", "model.safetensors": b"big"}}

# The Hub's client reads its endpoint on import, so it needs a process of its own.
CLIENT = """
import json, sys
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.errors import CheckpointError

def attempt(*arguments):
    try:
        return str(open_checkpoint(*arguments).folder)
    except CheckpointError as error:
        return str(error)

print(json.dumps({name: attempt(*arguments) for name, arguments in json.loads(sys.argv[1]).items()}))
"""
ATTEMPTS = {
    "first": ["lab/policy"],
    "again": ["lab/policy"],
    "tag": ["lab/policy", "v1"],
    "no revision": ["lab/policy", "v2"],
    "no repository": ["lab/absent"],
    "other model": ["lab/other"],
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/")
        owner, name, verb, revision, file = [*path.split("/", 4), "", "", "", ""][:5]
        files = REPOSITORIES.get(f"{owner}/{name}")
        if files is None:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", "v1", COMMIT):
            self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif verb == "resolve":
            if self.command == "GET":
                self.server.downloads.append(file)
            self.reply(200, files[file], {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(files[file])}"'})
        elif verb == "tree":
            tree = [
                {"type": "file", "path": key, "size": len(data), "oid": digest(data)} for key, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode(), {})
        else:
            self.reply(200, json.dumps({"id": f"{owner}/{name}", "sha": COMMIT}).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """(the folder or error of each attempt, every file that was downloaded)"""
    home = tmp_path_factory.mktemp("hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # Nothing is inherited but the path: a proxy, token or cache of the user's must play no part.
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(ROOT / "policy")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", CLIENT, json.dumps(ATTEMPTS)]
        try:
            result = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, timeout=300)
        finally:
            server.shutdown()
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), server.downloads


def test_only_the_needed_files_are_fetched_and_each_once(session):
    outcomes, downloads = session
    assert sorted(downloads) == sorted(NEEDED), outcomes
    assert outcomes["first"] == outcomes["again"] == outcomes["tag"]
    assert all((Path(outcomes["first"]) / name).read_bytes() == FILES[name] for name in NEEDED)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        ("no repository", "lab/absent is not a folder, and the Hub did not provide it"),
        ("no revision", "Revision Not Found"),
        ("other model", "lab/other is not a Cosmos3 checkpoint"),
    ],
)
def test_a_failure_is_one_line(session, attempt, message):
    outcome = session[0][attempt]
    assert message in outcome
    assert "\n" not in outcome
