"""Tokens and certificates change under a running server, and a file that is being written changes nothing."""

import ssl
from codecs import BOM_UTF8
from contextlib import closing
from http.client import HTTPSConnection

import grpc
import pytest
import trustme
from openpi_client.msgpack_numpy import packb, unpackb
from websockets.exceptions import ConnectionClosedError, WebSocketException
from websockets.sync.client import connect

from benchmarks import memory
from evenstep_client import PolicyClient, PolicyError
from evenstep_policy.errors import SettingsError
from evenstep_service.config.access import Access
from evenstep_service.config.credentials import Credentials
from evenstep_service.errors import ServingError
from tests.service.config.test_access import OBSERVATION, assert_answers, metadata, over_grpc, over_openpi
from tests.support.certificates import make_certificates
from tests.support.server import Server

OLD, NEW, ADMIN = "0ld" * 11, "n3w" * 11, "adm" * 11


def settle(rotating):
    rotating.poll()
    rotating.poll()


@pytest.fixture
def file(tmp_path):
    (tmp_path / "tokens").write_text(f"{OLD}\n")
    return tmp_path / "tokens"


@pytest.mark.parametrize(
    "content",
    [
        f"{OLD}\n{NEW}".encode(),
        BOM_UTF8 + f"{OLD} \r\n\r\n\t{NEW}\r\n".encode(),
        f"# until Friday\n{OLD}\n{NEW}\n\n".encode("utf-16"),
    ],
)
def test_a_token_file_reads_the_same_however_it_was_saved(file, content):
    tokens = Access(token_file=file).tokens
    file.write_bytes(content)
    tokens.file.poll()
    assert tokens.current == [OLD]  # its writer may not have finished
    tokens.file.poll()
    assert tokens.current == [OLD, NEW]
    assert Credentials(token_file=file).client_arguments()["token"] == OLD


def test_a_write_that_stalls_at_any_byte_neither_locks_robots_out_nor_admits_part_of_a_token(file, caplog):
    access, whole = Access(token_file=file), f"{OLD}\n{NEW}\n".encode()
    for content in (part for end in range(len(whole)) for part in (whole[:end], whole[:end].ljust(len(whole), b"\0"))):
        file.write_bytes(content)
        settle(access.tokens.file)
        assert access.tokens.current in ([OLD], [OLD, NEW]), content
    file.unlink()
    settle(access.tokens.file)
    assert access.admits(f"Bearer {OLD}") and not access.admits(None) and not access.admits("Bearer ")
    assert "rotation failed" in caplog.text and OLD[:6] not in caplog.text and NEW[:6] not in caplog.text


def test_certificates_that_are_cut_short_or_do_not_match_are_not_taken(tmp_path):
    files = make_certificates(tmp_path)
    certificates = Access(tls_cert=files.server.cert, tls_key=files.server.key, tls_client_ca=files.ca).certificates
    first, more = certificates.value, trustme.CA().cert_pem.bytes()
    for path in (files.server.cert, files.server.key, files.ca):
        whole = path.read_bytes()
        second_cut = files.client.key.read_bytes() if path == files.server.key else whole + more[:-100]
        for content in (b"", whole[:-100], second_cut):
            path.write_bytes(content)
            settle(certificates)
            assert certificates.value is first, (path, content)
        path.write_bytes(whole)


def test_a_rotation_cannot_make_the_robots_token_an_admins(file, tmp_path):
    (admins := tmp_path / "admins").write_text(ADMIN)
    access = Access(token_file=file, admin_token_file=admins)
    admins.write_text(f"{OLD}\n{NEW}\n")
    settle(access.admin_tokens.file)
    access.check_admin(f"Bearer {NEW}")
    for token in (OLD, ADMIN):
        with pytest.raises(ServingError, match="need the admin token"):
            access.check_admin(f"Bearer {token}")


def test_unusable_settings_are_refused_at_the_start(file, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "titled").write_text(f"Tokens of the robots\n{OLD}\n")
    for settings, message in [
        ({"token_file": tmp_path / "empty"}, "need a token on each line"),
        ({"token_file": tmp_path / "titled"}, "without a space"),
        ({"token_file": tmp_path / "absent"}, "--token-file: cannot read"),
        ({"token": OLD, "token_file": file}, "both set"),
        ({"token_file": file, "admin_token": OLD}, "also the robots' token"),
        ({"admin_folder": tmp_path}, "need --admin-token"),
        ({"admin_token": ADMIN, "admin_folder": file}, "need a folder"),
    ]:
        with pytest.raises(SettingsError, match=message):
            Access(**settings)


def over_http(server, ca, authorization, client):
    (context := ssl.create_default_context(cafile=ca)).load_cert_chain(client.cert, client.key)
    with closing(HTTPSConnection(server.wait_for_log(r"HTTP on https://(\S+)")[1], context=context)) as https:
        https.request("POST", "/predict", b"{", dict(metadata(authorization)))
        if https.getresponse().status == 401:
            raise PermissionError


@pytest.mark.slow
def test_every_port_follows_the_files_and_open_connections_last_as_long_as_their_token(file, tmp_path):
    def admitted(token, server_ca, client):
        outcomes = set()
        for ask in (over_grpc, over_openpi, over_http):
            try:
                ask(server, server_ca, f"Bearer {token}", client)
                outcomes.add(True)
            except (grpc.RpcError, OSError, WebSocketException):
                outcomes.add(False)
        (outcome,) = outcomes
        return outcome

    def over_stream(step):
        stream.push(step, OBSERVATION)
        return stream.read(30)[1]["actions"]

    def over_websocket():
        robot.send(packb(OBSERVATION))
        return unpackb(robot.recv(30))["actions"]

    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    old, new = (make_certificates(tmp_path / name) for name in ("old", "new"))
    (live := tmp_path / "live").symlink_to("old")  # as Kubernetes mounts a secret
    tls = "--tls-cert", live / "server.pem", "--tls-key", live / "server.key", "--tls-client-ca", live / "ca.pem"
    (context := ssl.create_default_context(cafile=old.ca)).load_cert_chain(old.client.cert, old.client.key)
    with Server(*tls, "--token-file", file, "--http-port", 0, command=memory.COMMAND) as server:
        options = {"ssl": context, "additional_headers": metadata(f"Bearer {OLD}"), "proxy": None}
        identity = {"tls_ca": old.ca, "tls_cert": old.client.cert, "tls_key": old.client.key}
        with (
            connect(f"wss://{server.openpi_address}", **options) as robot,
            PolicyClient(server.grpc_address, token=OLD, **identity) as client,
            client.stream() as stream,
        ):
            robot.recv(30)
            assert_answers(over_stream(0))
            assert admitted(OLD, old.ca, old.client) and not admitted(NEW, old.ca, old.client)

            file.write_text(f"{OLD}\n{NEW}\n")
            (tmp_path / "next").symlink_to("new")
            (tmp_path / "next").replace(live)
            server.wait_for_log("rotated the TLS files")
            server.wait_for_log("rotated --token-file")
            assert admitted(OLD, new.ca, new.client) and admitted(NEW, new.ca, new.client)
            assert not admitted(NEW, old.ca, new.client) and not admitted(NEW, new.ca, old.client)
            assert_answers(over_stream(1))
            assert_answers(over_websocket())

            file.write_text(f"{NEW}\n")
            server.wait_for_log("(?s)(rotated --token-file.*){2}")
            assert admitted(NEW, new.ca, new.client) and not admitted(OLD, new.ca, new.client)
            with pytest.raises(PolicyError, match="a wrong token") as ended:
                over_stream(2)
            assert ended.value.reason == "UNAUTHENTICATED"
            with pytest.raises(ConnectionClosedError, match="1008.*a wrong token"):
                over_websocket()
    assert OLD not in server.log and NEW not in server.log
