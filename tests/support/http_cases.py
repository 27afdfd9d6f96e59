"""A server with `--http-port`, and the conformance cases as its clients send them."""

import base64
import io
import json
import sys
import zlib
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPSConnection

import numpy as np
from PIL import Image

from tests.support.cases import CONFORMANCE
from tests.support.robot_cases import image
from tests.support.server import QUICK_TORCH, Server

# The other ports serve DROID meanwhile, at a size that takes no time to warm.
SMALL_DROID = ["--resolution", "64x64", "--image-height", "64", "--image-width", "64"]
# No reply holds the caption or its tokens, so this server prints them.
_TELLING = """
import json
from evenstep_policy.cosmos3.policy import Cosmos3Policy as Policy
from evenstep_service.commands import main

def prepare(self, *arguments, prepare=Policy.prepare, **named):
    job = prepare(self, *arguments, **named)
    told = json.dumps([job.caption, list(job.tokens), self.settings.domain_id])
    print(f"prepared {told}\\n", end="", flush=True)  # in one write, as two threads prepare
    return job

Policy.prepare = prepare
main()
"""


class HttpServer(Server):
    def __enter__(self):
        super().__enter__()
        self.http_address = self.wait_for_log(r"HTTP on https?://(\S+:\d+)")[1]
        return self

    def connect(self, tls=None):
        if tls is None:
            return HTTPConnection(self.http_address, timeout=120)
        return HTTPSConnection(self.http_address, timeout=120, context=tls)

    def call(self, path, body=None, headers=None, tls=None):
        """(status, JSON). With a body it is a POST."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        with closing(self.connect(tls)) as connection:
            headers = {"Content-Type": "application/json"} | (headers or {})
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def prepared(self):
        """[caption, token ids, domain] of each request so far."""
        return [json.loads(line[9:]) for line in self.log.splitlines() if line.startswith("prepared ")]


@contextmanager
def serving(case, folder, *flags, plan=(*QUICK_TORCH, *SMALL_DROID), **options):
    """`evenstep serve` with the case's settings as flags."""
    words = ["--checkpoint", CONFORMANCE / "checkpoints" / case["checkpoint"], "--http-port", 0]
    words += [word for name, value in case["settings"].items() for word in ("--" + name.replace("_", "-"), value)]
    if case["statistics"] is not None:
        (path := folder / "statistics.json").write_text(json.dumps(case["statistics"]))
        words += ["--action-stats-path", path]
    with HttpServer(*words, *plan, *flags, command=[sys.executable, "-c", _TELLING], **options) as server:
        yield server


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def body_of(case):
    request, items = case["request"], []
    for item, expected in zip(request.get("items", [request]), case["expected"]["items"], strict=True):
        pixels = _tiled(item["image"])
        assert zlib.crc32(pixels.tobytes()) == expected["picture_crc32"]
        items.append(item | {"image": encoded(pixels)})
    return {"items": items} if "items" in request else items[0]


def relative_error(actions, expected):
    actions, expected = np.array(actions), np.array(expected)
    assert actions.shape == expected.shape
    return np.linalg.norm(actions - expected) / np.linalg.norm(expected)


def check_case(server, case, headers=None):
    before = len(server.prepared())
    status, reply = server.call(case["route"], body_of(case), headers)
    assert (status, reply.get("error")) == (200, None)
    chunks, wanted = (
        [each["action"]] if "action" in each else each["actions"] for each in (reply, case["expected"]["reply"])
    )
    worst = max(relative_error(*pair) for pair in zip(chunks, wanted, strict=True))
    print(f"{case['name']}: relative error {worst:.2g}")
    assert worst <= 5e-5
    items = [[item["caption"], item["token_ids"], item["domain_id"]] for item in case["expected"]["items"]]
    assert sorted(server.prepared()[before:]) == sorted(items)
    return reply


def _tiled(tiles):
    if isinstance(tiles, str):
        return image(tiles)

    def tile(file, width, height):
        return Image.fromarray(image(file)).resize((width, height), Image.Resampling.BILINEAR)

    return np.concatenate([np.concatenate([tile(**each) for each in row], 1) for row in tiles])
