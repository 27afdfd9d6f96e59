"""What a server states about itself: in its log, in `GetPolicyInfo` and in its metrics."""

import sys
from dataclasses import replace

import pytest

from evenstep_client import PolicyClient
from evenstep_policy.checkpoint import open_checkpoint
from tests.support.cases import ROOT, TINY_EDGE
from tests.support.server import Server
from tests.support.world import write_distilled_checkpoint

COMMIT = "0123456789abcdef0123456789abcdef01234567"
# On torch, which needs no build. In bf16, because eager fp32 is the reference and is not judged.
WITH_A_WRONG_DENOISER = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from evenstep_engines.backends import get_backend
from evenstep_service.commands import main
from tests.support.sabotage import Miscomputing, too_large
backend = type(get_backend("torch"))
load = backend.load
backend.load = lambda self, built: Miscomputing(load(self, built), too_large)
main()
"""


def test_a_checkpoint_from_the_hub_knows_its_commit(tmp_path):
    local = open_checkpoint(TINY_EDGE)
    assert local.revision is None
    assert replace(local, name="lab/arm", folder=tmp_path / "snapshots" / COMMIT).revision == COMMIT


@pytest.mark.slow
def test_a_server_states_its_checkpoint_its_guards_and_a_failed_world_engine(tmp_path):
    checkpoint = write_distilled_checkpoint(tmp_path / "distilled")
    (config := tmp_path / "evenstep.toml").write_text(
        """
        checkpoint = "distilled"
        cache-dir = "engines"
        backend = "torch"
        precision = "bf16"
        parity = "warn"
        prompt-buckets = [256]
        on-limit = "refuse"
        token = "sesame"
        world-model = true
        guardrail = "none"
        geometries = ["image:80x48"]
        """
    )
    with (
        Server("--config", config, command=[sys.executable, "-c", WITH_A_WRONG_DENOISER]) as server,
        PolicyClient(server.grpc_address, token="sesame") as client,
    ):
        info, metrics, log = client.info(), server.metrics(), server.log
    assert (info["checkpoint"], info["checkpoint_revision"]) == ("distilled", "")
    assert (info["on_limit"], info["failed_parity_graphs"]) == ("refuse", ["world_denoise"])
    assert metrics.total("evenstep_parity_failed") == 1
    assert metrics.total("evenstep_parity_failed", graph="world_denoise") == 1
    assert f"serving checkpoint '{checkpoint}', revision none" in log
    assert "on_limit refuse" in log and "INFO a token is required" in log and "sesame" not in log
