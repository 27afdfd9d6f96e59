"""`evenstep bench`: that its report hangs together and its table is usable. Nothing here judges a speed."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from evenstep_client import PolicyClient
from evenstep_engines.options import EngineOptions
from evenstep_policy.cosmos3.checkpoint.synthetic import tiny_checkpoint
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import Shape
from evenstep_service.bench.capacity import ServerCosts, capacity
from evenstep_service.bench.kernels import encode_flops
from evenstep_service.bench.report import print_report
from evenstep_service.bench.server import serve
from evenstep_service.bench.workload import open_workload
from evenstep_service.commands import app
from evenstep_service.config.source import PolicySource
from tests.support.cases import TINY_EDGE, TOLERANCE
from tests.support.modules import load_module
from tests.support.server import QUICK_TORCH, Server, run_evenstep

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128, "action_chunk_size": 8}
FLAGS = ["--checkpoint", TINY_EDGE, *QUICK_TORCH, *(f"--{name}={value}" for name, value in SMALL.items())]
SOURCE = PolicySource(str(TINY_EDGE), None, SMALL, EngineOptions("torch", max_rows=2, prompt_buckets=(256,)))
THREADS = {"OMP_NUM_THREADS": str(torch.get_num_threads())}  # part of a table's identity


def in_process(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bench")


@pytest.fixture(scope="module")
def flags(folder):
    return [*FLAGS, "--cache-dir", folder / "cache"]


@pytest.fixture(scope="module")
def report(folder, flags):
    chosen = ["--parts", "all", "--against", "diffusers", "--repeats", 2, "--clients", 1, 3, "--json"]
    files = ["--save", folder / "costs.json", "--plot", folder / "plot.png"]
    done = run_evenstep("bench", *flags, *chosen, *files, env=THREADS)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def samples(summary):
    return np.array(summary["samples_s"])


@pytest.mark.slow
def test_every_stage_is_timed_and_they_fit_inside_the_round_trip(report):
    stages = dict(report["latency"]["stages"])
    total = samples(stages.pop("total"))
    measured = [samples(stages[name]) for name in ("prepare", "encode", "denoise", "finish")]
    assert (np.array(measured) > 0).all() and not samples(stages["prefill"]).any()  # the prompt is known
    assert (sum(measured) < total).all()  # `queue` is whatever remains, so it proves nothing
    assert sum(measured) + samples(stages["queue"]) == pytest.approx(total, abs=1e-5)
    assert (total < samples(report["latency"]["round_trip"])).all()
    assert stages["denoise"]["p50_s"] == pytest.approx(np.median(samples(stages["denoise"])))
    assert [(row["clients"], len(samples(row["round_trip"]))) for row in report["throughput"]] == [(1, 2), (3, 6)]
    assert (report["version"], report["hardware"]["threads"]) == (1, torch.get_num_threads())
    assert report["startup"]["total_s"] > sum(report["startup"]["phases_s"].values())


@pytest.mark.slow
def test_each_new_prompt_has_its_own_length_in_one_bucket_and_a_prefill(report):
    part = report["prompts"]
    assert len(set(part["prompt_tokens"]) - {report["latency"]["prompt_tokens"]}) == 15
    assert max(part["prompt_tokens"]) <= 256 and part["recompiles"] == 0
    assert (samples(part["prefill"]) > 0).all() and (samples(part["prefill"]) < samples(part["first"])).all()


@pytest.mark.slow
def test_the_span_holds_every_call_and_lies_inside_the_round_trip(report):
    part = report["overhead"]
    assert part["graph_calls"] == 5 and part["request_bytes"] > 96 * 128 * 3  # the image, and four steps
    gaps, span, round_trip = (samples(part[name]) for name in ("between_graphs", "span", "round_trip"))
    assert ((gaps > 0) & (gaps < span) & (span < round_trip)).all()


@pytest.mark.slow
def test_scaling_really_multiplies_the_prompt_and_the_clients(report):
    new, new_long, known, known_long, crowd = report["scaling"]
    assert new_long["prompt_tokens"] == pytest.approx(10 * new["prompt_tokens"], rel=0.01)
    assert known["flops"] < new["flops"] and known["flops"] < known_long["flops"] < new_long["flops"]
    assert (crowd["clients"], crowd["growth"]["flops"]) == (10, 10)


@pytest.mark.slow
def test_diffusers_is_timed_on_the_same_computation(report):
    part = report["diffusers"]
    assert part["forward_passes"] == {"ours": 5, "diffusers": 5}
    for name in ("encode_one_frame", "denoise_pass", "request"):
        assert 0 < part["stages"][name]["difference"] <= TOLERANCE


@pytest.mark.slow
def test_the_report_prints_and_plots(report, folder, capsys):
    print_report(report)
    assert f"takes {report['floor']['ratio']:.2f}x its bare kernels" in capsys.readouterr().out
    assert Image.open(folder / "plot.png").size == (1280, 1280)  # eight panels


@pytest.mark.slow
def test_serve_and_capacity_take_the_saved_table_and_a_preset(report, folder, flags):
    flags = [*flags, "--costs", folder / "costs.json", "--preset", "two-step"]
    medians = {Shape(**row["shape"]): row["median_s"] for row in report["costs"]["rows"]}
    calls = Shape("encode"), Shape("denoise", 2, 256), Shape("denoise", 1, 256)
    answer = json.loads(in_process("capacity", *flags, "--json"))
    assert answer["request_s"] == pytest.approx(sum(map(medians.get, calls)))
    with Server(*flags, env=THREADS) as server, PolicyClient(server.grpc_address) as client:
        assert client.infer(open_workload(SOURCE, None).request())["forward_passes"] == 3


@pytest.mark.slow
def test_a_table_of_another_thread_count_is_refused(report, folder, flags):
    table = json.loads((folder / "costs.json").read_text())
    table["rows"][0]["identity"]["threads"] += 1
    (path := folder / "other.json").write_text(json.dumps(table))
    with pytest.raises(SettingsError, match="another identity: threads"):
        in_process("capacity", *flags, "--costs", path)
    done = run_evenstep("serve", *flags, "--costs", path, env=THREADS)
    assert done.returncode == 1 and "another identity: threads" in done.stderr


@pytest.mark.parametrize("server", [None, {"overhead_s": 0}, {"overhead_s": float("nan"), "between_graphs_s": 0}])
def test_doubtful_server_costs_are_refused(report, folder, flags, server):
    (path := folder / "doubtful.json").write_text(json.dumps(report["costs"] | {"server": server}))
    with pytest.raises(SettingsError, match="need overhead_s and between_graphs_s"):
        in_process("capacity", *flags, "--costs", path)


def test_the_servers_own_work_takes_capacity_only_where_it_shares_the_cores():
    one, server = Shape("denoise", 1, 32), ServerCosts(overhead_s=0.25, between_graphs_s=0.125)
    on_cpu, on_gpu = (capacity([one], {one: 0.125}, 0.25, 2, server, each) for each in (True, False))
    assert (on_cpu.robots, on_cpu.robots_if_staggered) == (4, 8)
    assert (on_gpu.robots, on_gpu.robots_if_staggered) == (7, 16)


def test_requests_whose_guided_step_fills_a_call_share_nothing():
    one, two = Shape("denoise", 1, 32), Shape("denoise", 2, 32)
    assert capacity([two, one], {one: 0.25, two: 0.25}, 1, 1).shared_request_s == 0.5


@pytest.mark.slow
def test_random_weights_are_served_and_observations_come_from_a_folder(tmp_path):
    Image.new("RGB", (128, 96)).save(tmp_path / "view.png")
    state = {"observation/image": "view.png", "observation/joint_position": [0] * 7, "observation/gripper_position": 0}
    for name, prompt in (("a", "Go"), ("b", "Go to the cup")):
        (tmp_path / f"{name}.json").write_text(json.dumps(state | {"prompt": prompt}))
    source = replace(SOURCE, checkpoint=tiny_checkpoint(), options=replace(SOURCE.options, cache_dir=tmp_path / ".c"))
    workload = open_workload(source, tmp_path).for_cosmos3("this test")
    with serve(source) as served:
        tokens = [served.infer(workload.request(index)).reply["prompt_tokens"] for index in range(3)]
        run, calls = served.watch(workload.request(task="A task that is new"))
    for stage in ("encode", "prefill", "denoise"):  # the reply's stages enclose the calls that an observer saw
        seen = sum(end - start for graph, start, end in calls if graph == stage)
        assert 0 < seen < run.reply["server_timing"][f"{stage}_ms"] / 1000
    assert tokens == [workload.tokens(task) for task in ("Go", "Go to the cup", "Go")] and tokens[0] < tokens[1]


def test_the_encoders_arithmetic_agrees_with_torchs_count():

    checkpoint, geometry = tiny_checkpoint(), Geometry(64, 96, ())
    with FlopCounterMode(display=False) as counter:
        load_module("encode", checkpoint, geometry)({"canvas": torch.zeros(1, 64, 96, 3, dtype=torch.uint8)})
    assert encode_flops(checkpoint.vae_config, geometry) == pytest.approx(counter.get_total_flops(), rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--parts latency,speed", "--parts: got"),
        ("--clients 0", "--clients: got"),
        ("--against vllm", "--against: got"),
        ("--against diffusers --preset fp8", "cannot run these weights in fp8"),
        ("--no-whole-pipeline", "add --against"),
        ("--lerobot-python python3", "add --against lerobot"),
        ("--against lerobot --lerobot-python no/such/python", "there is no program no/such/python"),
        ("--against lerobot --precision fp16", "LeRobot has no fp16"),
        ("--layers 2", "add --shape"),
        ("--shape huge", "need edge or nano"),
        ("--shape edge --checkpoint demo", "leave out --checkpoint"),
        ("--plot plot.txt", "--plot: got"),
        ("--save no/such/folder/costs.json", "--save: cannot write"),
        ("--preset quick", "--preset: got"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_measured(arguments, problem):
    with pytest.raises(SettingsError, match=problem):
        in_process("bench", *arguments.split())
