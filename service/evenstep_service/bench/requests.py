"""The parts that time whole requests through gRPC: latency, throughput, new prompts, overhead and scaling."""

from collections.abc import Sequence
from timeit import timeit
from typing import Any

import grpc

from evenstep_client.protocol import proto
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_policy.cosmos3.policy import policy_geometry
from evenstep_service.bench import echo
from evenstep_service.bench.kernels import denoise_flops, encode_flops, prefill_flops
from evenstep_service.bench.server import Served
from evenstep_service.bench.timing import Result, ratio, summary
from evenstep_service.bench.workload import Cosmos3Workload, Workload
from evenstep_service.local_server import ask, child_process
from evenstep_service.observability.metrics import STAGES

PROMPT_LENGTHS = 15
FACTOR = 10  # by which `scaling` multiplies the prompt length and the clients
_ECHO_WARM_UPS = 5
_MEMORY = ("peak_resident_bytes", "gpu_bytes")  # each is None where it cannot be measured


def latency(served: Served, workload: Workload, repeats: int) -> Result:
    runs = [served.infer(workload.request(index)) for index in range(repeats)]
    return {
        "prompt_tokens": runs[0].reply["prompt_tokens"],
        "forward_passes": runs[0].reply["forward_passes"],
        "round_trip": summary([run.seconds for run in runs]),
        "stages": {
            stage: summary([run.reply["server_timing"].get(f"{stage}_ms", 0.0) / 1000 for run in runs])
            for stage in (*STAGES, "total")
        },
    }


def throughput(served: Served, workload: Workload, repeats: int, client_counts: Sequence[int]) -> list[Result]:
    rows, requests = [], [workload.request(index) for index in range(len(workload.observations))]
    for clients in client_counts:
        rounds = max(-(-repeats // clients), min(repeats, 2))
        elapsed, seconds = served.together(clients, rounds, requests)
        rows.append({"clients": clients, "requests_per_s": len(seconds) / elapsed, "round_trip": summary(seconds)})
    return rows


def prompts(served: Served, workload: Cosmos3Workload) -> Result:
    """Times prompts of new lengths, each only once, since a length is new only once in a server's life."""
    tokens, first, repeat, prefill = [], [], [], []
    for task in workload.tasks_in_one_bucket(PROMPT_LENGTHS, served.policy["prompt_buckets"]):
        (new, calls), (again, _) = (served.watch(workload.request(task=task)) for _ in range(2))
        tokens.append(new.reply["prompt_tokens"])
        first.append(new.seconds)
        repeat.append(again.seconds)
        prefill.append(sum(end - start for graph, start, end in calls if graph == "prefill"))
    extra = summary([new - again for new, again in zip(first, repeat, strict=True)])
    return {
        "prompt_tokens": tokens,
        "first": summary(first),
        "repeat": summary(repeat),
        "first_minus_repeat": extra,
        "prefill": summary(prefill),
        "share_of_request": ratio(extra, summary(repeat)),
        "recompiles": served.recompiles(),
    }


def overhead(served: Served, workload: Workload, repeats: int) -> Result:
    """Times what a request takes outside the engine's calls, beside a bare gRPC echo of the same bytes."""
    request = workload.request()
    message = proto.request_to_proto(request_from_dict(request)).SerializeToString()
    samples: dict[str, list[float]] = {}
    with (
        child_process(echo.__name__) as connection,
        grpc.insecure_channel(ask(connection, "address"), (*echo.ANY_SIZE, ("grpc.enable_http_proxy", 0))) as channel,
    ):
        send = channel.unary_unary(echo.METHOD)
        for _ in range(_ECHO_WARM_UPS):
            send(message)
        for _ in range(repeats):
            run, calls = served.watch(request)
            span = calls[-1][2]  # not from the reply, whose `queue` also holds the gaps between calls
            seconds = {"round_trip": run.seconds, "span": span, "overhead": run.seconds - span}
            seconds["between_graphs"] = span - sum(end - start for _, start, end in calls)
            # The first meets caches that the model has just emptied, as a request does. The second does not.
            seconds |= {name: timeit(lambda: send(message), number=1) for name in ("echo", "second_echo")}
            for name, value in seconds.items():
                samples.setdefault(name, []).append(value)
    times = {name: summary(values) for name, values in samples.items()}
    return times | {
        "graph_calls": len(calls),
        "request_bytes": len(message),
        "ratio": ratio(times["overhead"], times["echo"]),
    }


def scaling(served: Served, workload: Cosmos3Workload, repeats: int) -> list[Result]:
    """Compares long prompts and many clients with one client on a usual prompt that is just as new."""
    passes, usual = served.infer(workload.request()).reply["forward_passes"], workload.tokens(workload.task)
    short, long = ([workload.task_of(usual * by, f"{index}") for index in range(repeats)] for by in (1, FACTOR))
    cases = {
        "new prompt": (short, 1, True),
        "new long prompt": (long, 1, True),
        "known prompt": (short, 1, False),
        "known long prompt": (long, 1, False),
        "known prompt, many clients": (short, FACTOR, False),
    }
    rows, bases, measured = [], dict[bool, Result](), _run_cases(served, workload, cases, repeats)
    for name, (tasks, clients, is_new) in cases.items():
        tokens = workload.tokens(tasks[-1])
        row = {"case": name, "prompt_tokens": tokens, "clients": clients, **measured[name]}
        row["flops"] = clients * _flops(workload, tokens, passes, is_new)
        base = bases.setdefault(is_new, row)
        growth = {"time": row["time"]["p50_s"] / base["time"]["p50_s"]}
        growth |= {key: row[key] / base[key] if row[key] and base[key] else None for key in ("flops", *_MEMORY)}
        rows.append(row | {"growth": growth})
    return rows


def _run_cases(
    served: Served, workload: Workload, cases: dict[str, tuple[list[str], int, bool]], repeats: int
) -> dict[str, Result]:
    """Cases take turns. Each follows an untimed request, which takes back the memory that the reset freed."""
    seconds, memory = {name: list[float]() for name in cases}, {name: list[dict[str, Any]]() for name in cases}
    for turn in range(repeats):
        for name, (tasks, clients, is_new) in cases.items():
            request = workload.request(task=tasks[turn])
            was_reset = served.reset_peak()
            served.infer(workload.request() if is_new else request)
            seconds[name].append(served.together(clients, 1, [request])[0])
            memory[name].append(served.memory() | ({} if was_reset else {"peak_resident_bytes": None}))
    return {
        name: {"time": summary(seconds[name])}
        | {key: max(filter(None, (each[key] for each in memory[name])), default=None) for key in _MEMORY}
        for name in cases
    }


def _flops(workload: Cosmos3Workload, tokens: int, passes: int, is_new: bool) -> int:
    config, steps = workload.checkpoint.config, workload.settings.num_steps
    geometry = policy_geometry(config, workload.settings)
    guided = (passes - steps) * denoise_flops(config, geometry, workload.tokens(""))
    denoise = steps * denoise_flops(config, geometry, tokens) + guided
    return encode_flops(workload.checkpoint.vae_config, geometry) + is_new * prefill_flops(config, tokens) + denoise
