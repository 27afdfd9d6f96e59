"""What each release offered and stored, and ways to use today's evenstep as a user of a release would.

These tests import no internal module, so that moving one never means editing them.
"""

import hashlib
import json
import logging
import os
import platform
import shutil
from unittest import mock

import pytest
import torch
from mcap.reader import make_reader
from typer.testing import CliRunner

from evenstep_client.v1.recording_pb2 import RecordedPolicy, RecordedRequest
from evenstep_service.commands import app
from tests.support.cases import ROOT
from tests.support.server import environment

RELEASES = FIRST, LATEST = [ROOT / "tests/data/released" / commit for commit in ("0258285", "10a6cc3")]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name, scope="module")
# With tiny-edge, these are the flags that the stored files were made with.
FLAGS = [
    *("--image-height", "96", "--image-width", "128", "--resolution", "256"),
    *("--max-rows", "1", "--prompt-buckets", "256"),
]
# The fields of an identity that change with the machine, a library or the graphs, and so outdate what is stored.
MAY_CHANGE = ("graph_version", "backend_version", "device")
TOKENIZER_DIGEST = "08795d3fa66f8dda0d3ed93e36ff57c1940feeab21e238376279e2fbaa7b8c61"


def stored(release, name):
    return json.loads((release / name).read_text())


def copy_of_cache(release, folder):
    return shutil.copytree(release / "cache", folder / "cache")


def released_digest(*values):
    """How the releases derived their keys and fingerprints."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def assert_same_fingerprint(policy, released):
    """Of two RecordedPolicy messages, `policy` has the fingerprint that the release would have on this machine."""

    def fingerprint(identities):
        return released_digest(list(identities.values()), TOKENIZER_DIGEST, json.loads(released.settings_json))[:16]

    identities = json.loads(released.identities_json)
    assert fingerprint(identities) == released.info.policy_fingerprint
    here = {"backend_version": f"torch {torch.__version__}", "device": f"CPU ({platform.machine()})"}
    identities = {graph: identity | here for graph, identity in identities.items()}
    assert json.loads(policy.identities_json) == identities
    assert policy.info.policy_fingerprint == fingerprint(identities)


def evenstep(*arguments):
    """Runs a command in this process, which saves importing torch each time."""
    root = logging.getLogger()
    with (
        mock.patch.dict(os.environ, environment(), clear=True),
        mock.patch.object(root, "handlers", []),
        mock.patch.object(root, "level", root.level),
    ):
        return CliRunner().invoke(app, list(map(str, arguments)))


def json_from(*arguments):
    result = evenstep(*arguments, "--json")
    assert result.exit_code == 0, f"{result.exception!r}\n{result.output}"
    return json.loads(result.stdout)


def read_recording(path):
    """(its policy, its requests), read with the MCAP library as the docs advise."""
    with path.open("rb") as file:
        messages = [(channel.topic, message.data) for _, channel, message in make_reader(file).iter_messages()]
    [policy] = (RecordedPolicy.FromString(data) for topic, data in messages if topic == "/evenstep/policy")
    return policy, [RecordedRequest.FromString(data) for topic, data in messages if topic == "/evenstep/requests"]
