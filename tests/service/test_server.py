"""One small server, as a robot, a probe and an operator see it."""

import json
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from evenstep_client import PolicyClient, PolicyError
from evenstep_client.v1 import policy_pb2 as pb
from tests.support.cases import TOLERANCE, case, relative_error
from tests.support.server import QUICK_TORCH, Server, run_evenstep

SERVICE = "evenstep.v1.PolicyService"
SMALL = case("edge-small")
GRAPHS = ("encode", "prefill", "denoise")
STAGES = ("queue", "prepare", *GRAPHS, "finish")


def probe(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        statuses = [check(health_pb2.HealthCheckRequest(service=name)).status for name in ("", SERVICE)]
    return SimpleNamespace(
        health={health_pb2.HealthCheckResponse.ServingStatus.Name(status) for status in statuses},
        livez=server.get("/livez")[0],
        readyz=server.get("/readyz")[0],
        metrics=server.metrics(),
    )


@pytest.fixture(scope="module")
def server():
    """Also keeps what was seen while it loaded, which takes seconds, and before its first answer."""
    variables = {
        "EVENSTEP_CHECKPOINT": str(SMALL.checkpoint),
        "EVENSTEP_IMAGE_HEIGHT": "96",
        "EVENSTEP_IMAGE_WIDTH": "64",  # the flag beats it
    }
    flags = [*QUICK_TORCH, "--image-width", 128, "--resolution", 256, "--use-state", "True"]
    observation = SMALL.observation
    with Server(*flags, "--guidance-interval", 960, 1001, env=variables, wait_ready=False) as server:
        server.starting = probe(server)
        with PolicyClient(server.grpc_address) as client, pytest.raises(PolicyError) as refusal:
            client.infer(observation)
        server.early_refusal = refusal.value
        server.wait_until_ready()
        server.started = probe(server)
        yield server


@pytest.fixture
def client(server):
    with PolicyClient(server.grpc_address) as client:
        yield client


def assert_answers(client):
    reply = client.infer(SMALL.observation, seed=SMALL.seed)
    assert relative_error(reply["actions"], SMALL.expected["actions"]) <= TOLERANCE
    return reply


def test_a_starting_server_is_live_but_not_ready(server):
    seen = server.starting
    assert (seen.health, seen.livez, seen.readyz) == ({"NOT_SERVING"}, 200, 503)
    assert seen.metrics.total("evenstep_ready") == 0
    assert (server.early_refusal.code(), server.early_refusal.reason) == (grpc.StatusCode.UNAVAILABLE, "NOT_READY")


def test_a_warm_server_is_ready(server):
    seen = server.started
    assert (seen.health, seen.livez, seen.readyz) == ({"SERVING"}, 200, 200)
    assert seen.metrics.total("evenstep_ready") == 1
    assert server.log.rindex("warming shapes") < server.log.index("INFO ready")
    assert server.get("/health")[0] == 404


def test_known_series_start_at_zero(server):
    series = [("evenstep_request_duration_seconds_count", {})]
    series += [("evenstep_requests_total", {"code": code}) for code in ("OK", "INVALID_ARGUMENT", "INTERNAL")]
    series += [("evenstep_stage_duration_seconds_count", {"stage": stage}) for stage in STAGES]
    for name in ("recompiles", "engine_builds", "engine_rebuilds"):
        series += [(f"evenstep_{name}_total", {"graph": graph}) for graph in GRAPHS]
    assert {server.starting.metrics.total(name, **labels) for name, labels in series} == {0}


def test_an_answer_is_counted_and_timed(server, client):
    before, timing, after = server.metrics(), assert_answers(client)["server_timing"], server.metrics()

    def rise(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    assert rise("evenstep_requests_total") == rise("evenstep_requests_total", code="OK") == 1
    assert rise("evenstep_request_duration_seconds_sum") * 1000 == pytest.approx(timing["total_ms"], abs=0.01)
    for stage in STAGES:
        seconds = rise("evenstep_stage_duration_seconds_sum", stage=stage)
        assert seconds * 1000 == pytest.approx(timing[f"{stage}_ms"], abs=0.01)
    assert 0 < timing["denoise_ms"] < timing["total_ms"]


def test_reflection_describes_the_service(server):
    Question = reflection_pb2.ServerReflectionRequest
    with grpc.insecure_channel(server.grpc_address) as channel:
        ask = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        listed, found = ask(iter([Question(list_services=""), Question(file_containing_symbol=SERVICE)]))
    assert {SERVICE, "grpc.health.v1.Health"} <= {service.name for service in listed.list_services_response.service}
    files = map(FileDescriptorProto.FromString, found.file_descriptor_response.file_descriptor_proto)
    methods = {method.name for file in files for service in file.service for method in service.method}
    assert {"Infer", "GetPolicyInfo"} <= methods


def test_info_gives_the_settings_from_flags_variables_and_the_checkpoint(client):
    info = client.info()
    assert (info["family"], info["backend"], info["precision"]) == ("edge", "torch", "fp32")
    assert info["policy_fingerprint"] == assert_answers(client)["policy_fingerprint"] != ""
    assert info["limits"]["max_prompt_tokens"] == 4098
    expected = {
        "image_height_px": 96,
        "image_width_px": 128,
        "resolution": "256",
        "guidance_interval": {"low": 960, "high": 1001},
        "use_state": True,
        "prompt_format": "json",
        "action_space": "joint_pos",
        "action_chunk_size": 32,
        "rate_hz": 15,
    }
    assert {name: info["settings"][name] for name in expected} == expected


@pytest.mark.parametrize("name", ["no-guidance", "one-step", "eight-steps", "empty-prompt", "unicode"])
def test_a_requests_sampling_gives_what_a_server_set_that_way_would(client, name):
    example = case(f"edge-small-{name}")
    sampling = {key: value for key, value in example.settings.items() if key not in SMALL.settings}
    reply = client.infer(example.observation, seed=example.seed, **sampling)
    assert relative_error(reply["actions"], example.expected["actions"]) <= TOLERANCE
    assert reply["forward_passes"] == len(example.expected["denoiser_timesteps"])


def test_the_seed_that_the_server_picked_repeats_the_answer(client):
    first, second = (client.infer(SMALL.observation, num_steps=1) for _ in range(2))
    assert not np.array_equal(first["actions"], second["actions"])
    repeated = client.infer(SMALL.observation, num_steps=1, seed=first["seed"])
    np.testing.assert_array_equal(repeated["actions"], first["actions"])


def message(prompt="Pick up the cup", joints=(0,) * 7, cameras=("wrist", "exterior_1", "exterior_2"), rgb=192, **more):
    """Made by hand, as a C++ controller would, so that the Python client's own checks are out of the way."""
    image = {"raw": {"width_px": 8, "height_px": 8, "rgb": bytes(rgb)}} if isinstance(rgb, int) else {"encoded": rgb}
    state = {"joint_positions_rad": joints, "gripper_closed_fraction": 0}
    observation = {"prompt": prompt, "views": dict.fromkeys(cameras, image), "state": state}
    return pb.InferRequest(observation=observation, **more).SerializeToString()


def refusal_of(server, request):
    with grpc.insecure_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary(f"/{SERVICE}/Infer")(request)
    return refusal.value.code(), dict(refusal.value.trailing_metadata())["evenstep-reason"], refusal.value.details()


BAD_REQUESTS = {
    "no observation": (b"", ["observation", "missing"]),
    "not a message": (b"\xff\xff\xff", ["3 bytes", "InferRequest"]),
    "no cameras": (message(cameras=()), ["composite_image", "missing"]),
    "no wrist camera": (message(cameras=("exterior_1", "exterior_2")), ["views.wrist", "missing"]),
    "one exterior camera": (message(cameras=("wrist", "exterior_1")), ["views.exterior_2", "missing"]),
    "too few pixels": (message(rgb=191), ["views.wrist", "191", "192"]),
    "not an image": (message(rgb=b"hello"), ["views.wrist", "JPEG"]),
    "six joints": (message(joints=[0] * 6), ["joint_positions_rad", "6", "7 joint angles"]),
    "NaN": (message(joints=[0] * 6 + [np.nan]), ["joint_positions_rad", "nan"]),
    "degrees": (message(joints=[90] * 7), ["joint_positions_rad", "90", "radians"]),
    "long prompt": (message(prompt="the " * 4099), ["prompt", "tokens", "4098"]),
    "too many steps": (message(sampling={"num_steps": 101}), ["num_steps", "101", "100"]),
}


@pytest.mark.parametrize(("request_bytes", "words"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_bad_input_is_explained_and_the_next_request_is_answered(server, client, request_bytes, words):
    refused = server.metrics().total("evenstep_requests_total", code="INVALID_ARGUMENT")
    code, reason, details = refusal_of(server, request_bytes)
    assert (code, reason) == (grpc.StatusCode.INVALID_ARGUMENT, "INVALID_INPUT")
    assert [word for word in [*words, "need"] if word.lower() not in details.lower()] == [], details
    assert server.metrics().total("evenstep_requests_total", code="INVALID_ARGUMENT") == refused + 1
    example = case("edge-small-one-step")
    reply = client.infer(example.observation, seed=example.seed, num_steps=1)
    assert relative_error(reply["actions"], example.expected["actions"]) <= TOLERANCE


def test_a_spent_time_budget_gets_no_actions(server):
    code, reason, _ = refusal_of(server, message(time_budget={"nanos": 1}))
    assert (code, reason) == (grpc.StatusCode.DEADLINE_EXCEEDED, "BUDGET_EXPIRED")


@pytest.mark.parametrize("frontend", ["grpc", "metrics"])
def test_a_second_server_cannot_share_a_port(server, frontend):
    address = getattr(server, f"{frontend}_address")
    flags = ["--checkpoint", SMALL.checkpoint, *QUICK_TORCH, f"--{frontend}-port", address.rpartition(":")[2]]
    done = run_evenstep("serve", *flags, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert address in line and "in use" in line and f"--{frontend}-port" in line


def state_flags():
    stored = SMALL.stored_observation
    gripper = np.ravel(stored["observation/gripper_position"])[0]
    return ["--joint-position", *stored["observation/joint_position"], "--gripper-position", gripper]


def test_infer_prints_a_table_from_flags(server):
    image = ["--image", SMALL.images / "scene.png", "--prompt", SMALL.observation["prompt"]]
    done = run_evenstep("infer", "--server", server.grpc_address, *image, *state_flags(), "--seed", SMALL.seed)
    assert done.returncode == 0, done.stderr
    rows = np.array([line.split() for line in done.stdout.splitlines() if line.strip()[:1].isdigit()], float)
    assert rows[:, 0].tolist() == list(range(32))
    np.testing.assert_allclose(rows[:, 1:], SMALL.expected["actions"], atol=2e-4)  # it prints four decimals
    assert "radians at 15 Hz" in done.stdout


def test_infer_prints_json_from_a_file_that_flags_override(server, tmp_path):
    example, path = case("edge-small-eight-steps"), tmp_path / "observation.json"
    overridden = {"prompt": "Wave", "seed": 99, "observation/image": str(example.images / "scene.png")}
    path.write_text(json.dumps(example.stored_observation | overridden))
    flags = ["--prompt", example.observation["prompt"], "--seed", example.seed]
    flags += ["--num-steps", 8, "--shift", 3, "--guidance", 1.5]
    done = run_evenstep("infer", "--server", server.grpc_address, "--observation", path, "--json", *flags)
    assert done.returncode == 0, done.stderr
    assert relative_error(json.loads(done.stdout)["actions"], example.expected["actions"]) <= TOLERANCE


def test_infer_refuses_a_setting_that_the_server_would_ignore(server):
    done = run_evenstep("infer", "--server", server.grpc_address, "--action-space", "midtrain")
    assert done.returncode == 1
    assert done.stderr.startswith("error: --action-space cannot go with --server")
