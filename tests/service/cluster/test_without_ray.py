"""What is refused before Ray starts, and a replica's health. Nothing here starts Ray."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from evenstep_policy.errors import SettingsError
from evenstep_service.cluster import local
from evenstep_service.cluster.config import read_args
from evenstep_service.cluster.options import Scaling
from evenstep_service.cluster.replica import Replica
from evenstep_service.config.access import Access
from evenstep_service.config.options import Listening
from tests.support.cases import ROOT
from tests.support.sleeping import SleepingPolicy, until


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("EVENSTEP_TOKEN", raising=False)


def local_options(**args):
    options, _ = read_args({"flags": "--checkpoint some/policy --metrics-port 0", **args})
    return replace(options, metrics_host="127.0.0.1")


def test_the_shipped_config_is_valid():
    config = yaml.safe_load((ROOT / "deploy/ray/serve.yaml").read_text())
    options, scaling = read_args(config["applications"][0]["args"])
    assert (scaling.replicas, scaling.most, options.require_token) == (2, 4, True)


def test_flags_are_read_as_serve_reads_them():
    options, _ = read_args({"flags": "--checkpoint-path 'my policy' --guidance-interval 960 1001 --use_state False"})
    [source] = options.policies.sources.values()
    assert source.checkpoint == "my policy"
    assert source.settings == {"guidance_interval": (960, 1001), "use_state": False}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--token hunter2", "set EVENSTEP_TOKEN on every node"),
        ("--port 9000", "http_options.port"),
        ("--host 127.0.0.1", "every interface"),
        ("--seed 3", "cannot share one sequence"),
        ("--replicas 0", "--replicas: got 0"),
        ("--max-replicas 2", "needs --replicas"),
        ("--replicas 3 --max-replicas 2", "need 3 or more"),
        ("--replicas 3 --robots-per-replica 2", "needs --max-replicas"),
        ("'unclosed", "args.flags"),
    ],
)
def test_flags_that_a_cluster_cannot_honour_are_refused(flags, message):
    with pytest.raises(SettingsError, match=message) as raised:
        read_args({"flags": f"--checkpoint some/policy {flags}"})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("tls", "message"), [(False, "accept that with --host 0.0.0.0"), (True, "no TLS")])
def test_nothing_is_exposed_that_was_not_asked_for(monkeypatch, tls, message):
    monkeypatch.setattr(local, "_prepare_environment", lambda *_: pytest.fail("Ray would have started"))
    options, access = local_options(), SimpleNamespace(tls_cert="server.pem") if tls else Access()
    with pytest.raises(SettingsError, match=message):
        local.run_cluster(options.policies, Listening(), access, options.serving, options.logs, Scaling(2))


def test_each_replica_gets_a_gpu_or_else_a_share_of_the_cores():
    options = local_options()
    assert local._share({"CPU": 16, "GPU": 4}, options, Scaling(2, 3)) == {"num_cpus": 5, "num_gpus": 1}
    assert local._share({"CPU": 2}, options, Scaling(3)) == {"num_cpus": 0.666}
    with pytest.raises(SettingsError, match="5 replicas need a GPU each, and this machine has 4"):
        local._share({"CPU": 16, "GPU": 4}, options, Scaling(2, 5))


def test_a_replica_does_not_start_open_on_a_node_that_lacks_the_token():
    with pytest.raises(SettingsError, match="EVENSTEP_TOKEN is not set on this Ray node"):
        Replica(local_options())


def test_a_replica_does_not_start_on_a_transport_too_narrow_for_a_request(monkeypatch):
    monkeypatch.setenv("RAY_SERVE_PROXY_USE_GRPC", "1")
    with pytest.raises(SettingsError, match="needs RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH=134217728"):
        Replica(local_options(require_token=False))


def test_a_replica_whose_device_is_lost_fails_its_health_checks():
    async def scenario():
        replica = Replica(local_options(require_token=False))
        replica.service.models.install(SleepingPolicy(1, 0).loaded())
        await replica.check_health()
        assert [each.policy for each in (await replica.Check(b"")).policies] == ["default"]
        replica.service.scheduler.check_device(SimpleNamespace(synchronize=lambda: 1 / 0))
        await until(replica.service.scheduler.device_lost.done)
        with pytest.raises(RuntimeError, match="device is lost"):
            await replica.check_health()
        assert not (await replica.Check(b"")).policies
        await replica.close()

    asyncio.run(scenario())
