"""Tokens, TLS and client certificates, on both frontends of a real server whose policy computes nothing."""

import re
import ssl
from codecs import BOM_UTF8
from contextlib import closing
from http.client import HTTPSConnection
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from openpi_client.msgpack_numpy import packb, unpackb
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from benchmarks import memory
from evenstep_client.protocol import proto
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_client.v1.policy_pb2_grpc import PolicyServiceStub
from evenstep_policy.errors import SettingsError
from evenstep_service.config.access import Access
from tests.support import sleeping
from tests.support.cases import CONFORMANCE
from tests.support.certificates import make_certificates
from tests.support.server import Server, run_evenstep

TOKEN = "correct-horse-4711"
OBSERVATION = {
    "prompt": "wait",
    "observation/image": np.zeros((16, 16, 3), np.uint8),
    "observation/joint_position": sleeping.POSE,
    "observation/gripper_position": 0.0,
}
REQUEST = proto.request_to_proto(request_from_dict(OBSERVATION))
WRONG = [None, "Bearer wrong-horse", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}1", f"Basic {TOKEN}", TOKEN, "Bearer"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("strangers"))


def tls_server(files, *flags, env=None):
    identity = ["--tls-cert", files.server.cert, "--tls-key", files.server.key]
    return Server(*identity, *flags, command=sleeping.command(1, 0), env=env)


@pytest.fixture(scope="module")
def with_token(files):
    with tls_server(files, env={"EVENSTEP_TOKEN": TOKEN + "\n"}) as server:
        yield server


@pytest.fixture(scope="module")
def mutual(files):
    with tls_server(files, "--tls-client-ca", files.ca) as server:
        yield server


def channel(server, ca, client=None):
    if ca is None:
        return grpc.insecure_channel(server.grpc_address)
    identity = (client.key.read_bytes(), client.cert.read_bytes()) if client else ()
    return grpc.secure_channel(server.grpc_address, grpc.ssl_channel_credentials(ca.read_bytes(), *identity))


def metadata(authorization):
    return [("authorization", authorization)] if authorization else []


def over_grpc(server, ca, authorization=None, client=None):
    with channel(server, ca, client) as opened:
        reply = PolicyServiceStub(opened).Infer(REQUEST, metadata=metadata(authorization), timeout=30)
    return proto.reply_from_proto(reply).actions


def over_openpi(server, ca, authorization=None, client=None):
    context = ca and ssl.create_default_context(cafile=ca)
    if client:
        context.load_cert_chain(client.cert, client.key)
    url = f"{'wss' if ca else 'ws'}://{server.openpi_address}"
    with connect(url, ssl=context, additional_headers=metadata(authorization), proxy=None) as connection:
        connection.recv(30)
        connection.send(packb(OBSERVATION))
        return unpackb(connection.recv(30))["actions"]


both_frontends = pytest.mark.parametrize("ask", [over_grpc, over_openpi])


def assert_answers(actions):
    np.testing.assert_array_equal(actions[:, :7], np.tile(np.float32(sleeping.POSE), (32, 1)))


def assert_no_connection(ask, *arguments, **options):
    with pytest.raises((grpc.RpcError, OSError, WebSocketException)) as caught:
        ask(*arguments, **options)
    assert not isinstance(caught.value, InvalidStatus | TimeoutError)
    assert ask is over_openpi or caught.value.code() == grpc.StatusCode.UNAVAILABLE


@pytest.mark.slow
@both_frontends
@pytest.mark.parametrize("scheme", ["Bearer", "Api-Key", "bearer"])
def test_the_token_works_in_either_scheme(with_token, files, ask, scheme):
    assert_answers(ask(with_token, files.ca, f"{scheme} {TOKEN}"))


@pytest.mark.slow
@pytest.mark.parametrize("authorization", WRONG)
def test_every_rpc_refuses_a_wrong_or_missing_token(with_token, files, authorization):
    options = {"metadata": metadata(authorization), "timeout": 30}
    with channel(with_token, files.ca) as opened:
        stub = PolicyServiceStub(opened)
        calls = {
            "Infer": lambda: stub.Infer(REQUEST, **options),
            "InferBatch": lambda: stub.InferBatch(pb.InferBatchRequest(requests=[REQUEST]), **options),
            "Stream": lambda: list(stub.Stream(iter([pb.StreamRequest(request=REQUEST)]), **options)),
            "GetPolicyInfo": lambda: stub.GetPolicyInfo(pb.GetPolicyInfoRequest(), **options),
            "ListPolicies": lambda: stub.ListPolicies(pb.ListPoliciesRequest(), **options),
        }
        assert set(calls) == set(pb.DESCRIPTOR.services_by_name["PolicyService"].methods_by_name)
        for call in calls.values():
            with pytest.raises(grpc.RpcError) as caught:
                call()
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
            assert "Bearer TOKEN" in caught.value.details() and "horse" not in caught.value.details()


@pytest.mark.slow
@pytest.mark.parametrize("authorization", WRONG)
def test_openpi_refuses_a_wrong_or_missing_token(with_token, files, authorization):
    with pytest.raises(InvalidStatus) as caught:
        over_openpi(with_token, files.ca, authorization)
    assert caught.value.response.status_code == 401
    assert b"Bearer TOKEN" in caught.value.response.body and b"horse" not in caught.value.response.body


@pytest.mark.slow
def test_openpi_sends_no_session_ticket_for_a_threaded_client_to_trip_over(with_token, files):
    https = HTTPSConnection(with_token.openpi_address, timeout=30, context=ssl.create_default_context(cafile=files.ca))
    https.request("GET", "/healthz")
    with https.sock as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"  # a ticket would have come before it
        assert (connection.version(), connection.session.has_ticket) == ("TLSv1.3", False)


@pytest.mark.slow
def test_health_needs_no_token(with_token, files):
    with channel(with_token, files.ca) as opened:
        reply = health_pb2_grpc.HealthStub(opened).Check(health_pb2.HealthCheckRequest(), timeout=30)
    assert reply.status == reply.SERVING
    https = HTTPSConnection(with_token.openpi_address, timeout=30, context=ssl.create_default_context(cafile=files.ca))
    https.request("GET", "/healthz")
    assert https.getresponse().status == with_token.get("/readyz")[0] == 200
    https.close()


@pytest.mark.slow
@both_frontends
def test_no_token_reaches_the_log_or_the_metrics(with_token, files, ask):
    before = with_token.metrics().total("evenstep_requests_total")
    ask(with_token, files.ca, f"Bearer {TOKEN}")
    with pytest.raises((grpc.RpcError, InvalidStatus)):
        ask(with_token, files.ca, "Bearer wrong-horse")
    assert with_token.metrics().total("evenstep_requests_total") == before + 2
    assert "horse" not in with_token.log + with_token.get("/metrics")[1]


@pytest.mark.slow
def test_infer_sends_the_token():
    flags = ["--prompt", "wait", "--image", CONFORMANCE / "images/scene.png", "--gripper-position", 0]
    flags += ["--joint-position", 1, *sleeping.POSE[1:]]
    with Server("--token", TOKEN, command=sleeping.command(1, 0)) as server:
        done = run_evenstep("infer", "--server", server.grpc_address, *flags, env={"EVENSTEP_TOKEN": TOKEN})
    assert "Beyond the robot's limits: jump" in done.stdout, done.stderr


@pytest.mark.slow
def test_the_token_is_not_in_the_help_or_a_repr():
    done = run_evenstep("serve", "--help", env={"EVENSTEP_TOKEN": TOKEN})
    assert "EVENSTEP_TOKEN" in done.stdout and TOKEN not in done.stdout + done.stderr + repr(Access(TOKEN))


@pytest.mark.slow
@both_frontends
def test_tls_leaves_no_plain_way_in(with_token, files, strangers, ask):
    assert_no_connection(ask, with_token, None, f"Bearer {TOKEN}")
    assert_no_connection(ask, with_token, strangers.ca, f"Bearer {TOKEN}")
    assert_answers(ask(with_token, files.ca, f"Bearer {TOKEN}"))
    assert "Traceback" not in with_token.log


@pytest.mark.slow
@both_frontends
def test_mutual_tls_admits_only_the_authoritys_clients(mutual, files, strangers, ask):
    assert_no_connection(ask, mutual, files.ca)
    assert_no_connection(ask, mutual, files.ca, client=strangers.client)
    assert_answers(ask(mutual, files.ca, client=files.client))
    assert "Traceback" not in mutual.log


@pytest.mark.slow
@pytest.mark.slow
def test_an_intermediate_authority_admits_its_own_clients_and_not_its_siblings(files, tmp_path):
    def identity(name, authority):
        (path := tmp_path / name).write_bytes(authority.issue_cert(name).private_key_and_cert_chain_pem.bytes())
        return SimpleNamespace(cert=path, key=path)

    def over_http(server, ca, client):
        (context := ssl.create_default_context(cafile=ca)).load_cert_chain(client.cert)
        with closing(HTTPSConnection(server.wait_for_log(r"HTTP on https://(\S+)")[1], context=context)) as https:
            https.request("GET", "/")
            return https.getresponse().status

    root = trustme.CA()
    fleet = root.create_child_ca()
    own, sibling = identity("own", fleet), identity("sibling", root.create_child_ca())
    (tmp_path / "fleet").write_bytes(BOM_UTF8 + fleet.cert_pem.bytes().replace(b"\n", b"\r\n"))  # as Notepad saves it
    flags = "--tls-cert", files.server.cert, "--tls-key", files.server.key, "--tls-client-ca", tmp_path / "fleet"
    with Server(*flags, "--http-port", 0, command=memory.COMMAND) as server:
        for ask in (over_grpc, over_openpi):
            assert_answers(ask(server, files.ca, client=own))
        assert over_http(server, files.ca, own) == 200
        for ask in (over_grpc, over_openpi, over_http):
            with pytest.raises((grpc.RpcError, OSError, WebSocketException)):
                ask(server, files.ca, client=sibling)
    assert not re.search(r"^[IWE]\d{4} ", server.log, re.MULTILINE)  # gRPC's own lines, which bypass our log


def test_listening_publicly_warns_unless_clients_are_known_and_traffic_is_encrypted(files, with_token):
    tls = {"tls_cert": files.server.cert, "tls_key": files.server.key}
    for address in ("127.0.0.1", "127.0.0.2", "::1"):
        assert Access().exposure(address) is None
    for address in ("0.0.0.0", "::", "192.0.2.1"):
        assert f"on {address} without a token or TLS" in Access().exposure(address)
        assert "in the clear" in Access(TOKEN).exposure(address)
        assert "without a token or client certificates" in Access(**tls).exposure(address)
        assert Access(TOKEN, **tls).exposure(address) is None
        assert Access(**tls, tls_client_ca=files.ca).exposure(address) is None


def test_unusable_settings_are_refused_at_the_start(files, tmp_path):
    cert, key = files.server.cert, files.server.key
    for settings, message in [
        ({"token": " \n"}, "--token"),
        ({"token": "pässword"}, "printable ASCII"),
        ({"tls_cert": cert}, "both --tls-cert and --tls-key"),
        ({"tls_client_ca": files.ca}, "both --tls-cert and --tls-key"),
        ({"tls_cert": cert, "tls_key": files.client.key}, "matching"),
        ({"tls_cert": cert, "tls_key": tmp_path / "absent"}, "No such file"),
        ({"tls_cert": cert, "tls_key": key, "tls_client_ca": key}, "--tls-client-ca"),
    ]:
        with pytest.raises(SettingsError, match=message):
            Access(**settings)


@pytest.mark.parametrize("variable", ["EVENSTEP_TOKEN", "EVENSTEP_TLS_CERT", "EVENSTEP_TLS_CLIENT_CA"])
def test_a_variable_that_came_out_empty_does_not_open_the_server(monkeypatch, variable):
    monkeypatch.setenv(variable, "")
    with pytest.raises(SettingsError, match=f"{variable} is set but empty"):
        Access()
