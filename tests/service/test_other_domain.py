"""A checkpoint of another domain, with no description, serves only what names a domain in each request."""

import json

import pytest

from evenstep_client import PolicyClient, PolicyError
from tests.support.cases import TINY_EDGE, case
from tests.support.server import QUICK_TORCH, Server


@pytest.mark.parametrize(
    "flags",
    [
        ("--world-model", "--guardrail", "none"),
        ("--http-port", 0, "--prompt-format", "json", "--action-normalization", "none", "--raw-action-dim", 10),
    ],
)
@pytest.mark.slow
def test_the_server_starts_and_no_franka_gets_actions(tmp_path, flags):
    for part in TINY_EDGE.iterdir():
        if part.name != "checkpoint.json":
            (tmp_path / part.name).symlink_to(part)
    (tmp_path / "checkpoint.json").write_text(json.dumps({"policy": {"domain_name": "libero"}}))
    with Server("--checkpoint", tmp_path, *QUICK_TORCH, *flags) as server, PolicyClient(server.grpc_address) as client:
        with pytest.raises(PolicyError) as refused:
            client.infer(case("edge-small").observation)
        assert refused.value.reason == "NOT_A_POLICY" and "pass --robot libero" in server.log
