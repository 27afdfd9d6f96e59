"""Time and memory at ten times the prompt length and ten times the clients, beside the growth of the arithmetic."""

from collections.abc import Sequence
from typing import Any

from evenstep_policy.policy import policy_geometry
from evenstep_service.bench.arithmetic import denoise_flops, encode_flops, prefill_flops
from evenstep_service.bench.served import Served
from evenstep_service.bench.timing import Result, summary
from evenstep_service.bench.workload import Workload

FACTOR = 10


def scaling(served: Served, workload: Workload, repeats: int) -> list[Result]:
    """Each case is compared with one client on a prompt of the usual length that is just as new."""
    passes, usual = served.infer(workload.request()).reply["forward_passes"], workload.tokens(workload.task)
    short, long = ([workload.task_of(usual * by, f"{index}") for index in range(repeats)] for by in (1, FACTOR))
    cases = {
        "new prompt": (short, 1, True),
        "new long prompt": (long, 1, True),
        "known prompt": (short, 1, False),
        "known long prompt": (long, 1, False),
        "known prompt, many clients": (short, FACTOR, False),
    }
    rows, bases = [], dict[bool, Result]()
    for (name, (tasks, clients, is_new)), measured in zip(
        cases.items(), _run(served, workload, cases, repeats), strict=True
    ):
        tokens = workload.tokens(tasks[-1])
        row = {"case": name, "prompt_tokens": tokens, "clients": clients, **measured}
        row["flops"] = clients * _flops(workload, tokens, passes, is_new)
        base = bases.setdefault(is_new, row)
        growth = {"time": row["time"]["p50_s"] / base["time"]["p50_s"]}
        growth |= {key: _quotient(row[key], base[key]) for key in ("flops", "peak_resident_bytes", "gpu_bytes")}
        rows.append(row | {"growth": growth})
    return rows


def _run(
    served: Served, workload: Workload, cases: dict[str, tuple[list[str], int, bool]], repeats: int
) -> list[Result]:
    """Cases take turns. Each follows an untimed request, which takes back the memory that the reset freed."""
    seconds, memory = {name: list[float]() for name in cases}, {name: list[dict[str, Any]]() for name in cases}
    for turn in range(repeats):
        for name, (tasks, clients, is_new) in cases.items():
            request = workload.request(task=tasks[turn])
            was_reset = served.reset_peak()
            served.infer(workload.request() if is_new else request)
            seconds[name].append(served.together(clients, 1, [request])[0])
            memory[name].append(served.memory() | ({} if was_reset else {"peak_resident_bytes": None}))
    return [
        {"time": summary(seconds[name])}
        | {key: _highest([each[key] for each in memory[name]]) for key in ("peak_resident_bytes", "gpu_bytes")}
        for name in cases
    ]


def _flops(workload: Workload, tokens: int, passes: int, is_new: bool) -> int:
    config, steps = workload.checkpoint.config, workload.settings.num_steps
    geometry = policy_geometry(config, workload.settings)
    guided = (passes - steps) * denoise_flops(config, geometry, workload.tokens(""))
    denoise = steps * denoise_flops(config, geometry, tokens) + guided
    return encode_flops(workload.checkpoint.vae_config, geometry) + is_new * prefill_flops(config, tokens) + denoise


def _highest(values: Sequence[int | None]) -> int | None:
    return max(filter(None, values), default=None)


def _quotient(above: int | None, below: int | None) -> Any:
    return above / below if above and below else None
