"""The answers of NVIDIA's own HTTP servers, from `evenstep serve` with each case's settings as flags."""

import pytest

from evenstep_client import PolicyClient
from tests.support.cases import CONFORMANCE
from tests.support.http_cases import check_case, serving
from tests.support.robot_cases import HTTP_CASES, ROBOTS, image

pytestmark = pytest.mark.system  # each needs a server of its own; test_http.py has two of them


@pytest.mark.parametrize("name", HTTP_CASES)
def test_case(name, tmp_path):
    with serving(HTTP_CASES[name], tmp_path) as server:
        check_case(server, HTTP_CASES[name])
        assert server.metrics().total("evenstep_recompiles_total") == 0


def test_an_export_for_an_unknown_robot_is_served_on_this_port_alone(tmp_path):
    case = HTTP_CASES["libero-small-matrix-guided"]
    export = case | {"checkpoint": ROBOTS / "checkpoints" / "tiny-export-nano"}
    with serving(export, tmp_path, "--base-checkpoint", CONFORMANCE / "checkpoints" / "tiny-nano") as server:
        check_case(server, case)
        with PolicyClient(server.grpc_address) as client, pytest.raises(Exception, match="only the HTTP port"):
            client.infer({"prompt": "wait", "observation/image": image("scene.png")})
