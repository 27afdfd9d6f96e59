"""`evenstep bench`"""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from evenstep_policy.errors import SettingsError
from evenstep_service.commands._shared import PLOT_FORMATS, USUAL, check_writable, writing
from evenstep_service.config.flags import NUMBER_LIST, PolicyFlags, flag, parse_numbers, with_flags
from evenstep_service.config.options import ServingOptions
from evenstep_service.config.source import PolicySource

_PARTS = ("latency", "throughput", "prompts", "overhead", "floor", "scaling")
_LEROBOT_PYTHON = Path(".venv-lerobot/bin/python")
_PARTS_HELP = f"Any of {', '.join(_PARTS)}, or all. Default: all but scaling; none beside --against or --save."


@with_flags(USUAL)
def bench(
    policy: PolicyFlags,
    parts: Annotated[str | None, flag(_PARTS_HELP)] = None,
    repeats: Annotated[int, flag("Samples of each timing. A p99 needs hundreds.", min=1)] = 10,
    clients: Annotated[str, flag("Numbers of clients, for throughput.", metavar=NUMBER_LIST)] = "1,4,8",
    against: Annotated[str | None, flag("A peer to compare with: lerobot, or diffusers (the `bench` extra).")] = None,
    lerobot_python: Annotated[Path | None, flag(f"The Python that has LeRobot. Default: {_LEROBOT_PYTHON}.")] = None,
    whole_pipeline: Annotated[
        bool | None, flag("With diffusers, compare whole requests as well as stages. Default: on, except with --shape.")
    ] = None,
    shape: Annotated[str | None, flag("Random weights in place of a checkpoint: edge or nano.")] = None,
    layers: Annotated[int | None, flag("Layers of --shape. Default: as published.", min=1, max=256)] = None,
    observations: Annotated[
        Path | None, flag("What to send, as for --calibration. Default: an image of noise.")
    ] = None,
    save: Annotated[Path | None, flag("Time every planned shape, and write the table for --costs.")] = None,
    plot: Annotated[Path | None, flag("Also draw the results: a .png, .svg or .pdf file.")] = None,
    as_json: Annotated[bool, flag("Print JSON, with every sample, instead of tables.", "--json")] = False,
) -> None:
    """Measure latency, throughput and overhead. Starts a server of its own, and can compare it with a peer."""
    chosen = _parts(parts) if parts is not None else () if against or save else None
    counts = _client_counts(clients)
    _check_baseline(against, whole_pipeline, policy)
    lerobot_python = _lerobot_python(against, lerobot_python)
    check_writable("--save", save)
    check_writable("--plot", plot, *PLOT_FORMATS)
    if save and plot and save.resolve() == plot.resolve():
        raise SettingsError("--save and --plot name the same file")
    source = _source(policy, shape, layers)
    from evenstep_service.bench.report import draw, print_report
    from evenstep_service.bench.run import Choices, run_bench

    whole = shape is None if whole_pipeline is None else whole_pipeline
    choices = Choices(chosen, repeats, counts, against == "diffusers", whole, observations, save, lerobot_python)
    report = run_bench(source, choices)
    if as_json:
        typer.echo(json.dumps(report))
    else:
        print_report(report)
    if plot:
        with writing("--plot", plot):
            draw(report).savefig(plot)


def _parts(text: str) -> tuple[str, ...]:
    names = tuple(text.replace(",", " ").split())
    if not names or not set(names) <= {*_PARTS, "all"}:
        raise SettingsError(f"--parts: got {text!r:.80}, need all, or some of {', '.join(_PARTS)}")
    return _PARTS if "all" in names else names


def _client_counts(text: str) -> tuple[int, ...]:
    counts, most = parse_numbers("clients", text, int), ServingOptions().max_queued_requests
    if not counts or not all(1 <= count <= most for count in counts):
        raise SettingsError(f"--clients: got {text!r:.80}, need numbers from 1 to {most}")
    return tuple(dict.fromkeys(counts))


def _check_baseline(against: str | None, whole_pipeline: bool | None, policy: PolicyFlags) -> None:
    if against not in (None, "diffusers", "lerobot"):
        raise SettingsError(f"--against: got {against!r:.40}, need diffusers or lerobot")
    if against == "lerobot" and policy.options.precision in ("fp8", "fp16"):
        raise SettingsError(f"--against: LeRobot has no {policy.options.precision}; need fp32 or bf16")
    if against != "diffusers":
        if whole_pipeline is not None:
            raise SettingsError("--whole-pipeline: only a comparison with diffusers has one; add --against diffusers")
    elif policy.options.precision == "fp8":
        raise SettingsError("--against: diffusers cannot run these weights in fp8; need fp32, bf16 or fp16")
    elif missing := [name for name in ("diffusers", "accelerate") if find_spec(name) is None]:
        raise SettingsError(f"--against diffusers needs {' and '.join(missing)}; install evenstep's `bench` extra")


def _lerobot_python(against: str | None, given: Path | None) -> Path | None:
    if against != "lerobot":
        if given is not None:
            raise SettingsError("--lerobot-python: only a comparison with LeRobot uses it; add --against lerobot")
        return None
    if (python := shutil.which(given or _LEROBOT_PYTHON)) is None:
        raise SettingsError(
            f"--lerobot-python: there is no program {given or _LEROBOT_PYTHON}; name a Python that has "
            "lerobot[cosmos3], or run `make .venv-lerobot/.installed` in a checkout"
        )
    return Path(python)


def _source(policy: PolicyFlags, shape: str | None, layers: int | None) -> PolicySource:
    if shape is None:
        if layers is not None:
            raise SettingsError("--layers: only random weights can have another depth; add --shape edge or nano")
        return policy.source()
    if {"checkpoint", "policy", "revision", "base_checkpoint"} & set(policy.typed):
        raise SettingsError("--shape stands in for a checkpoint; leave out --checkpoint and --revision")
    from evenstep_policy.cosmos3.checkpoint.synthetic import PUBLISHED, synthetic_checkpoint

    if shape not in PUBLISHED:
        raise SettingsError(f"--shape: got {shape!r:.40}, need {' or '.join(PUBLISHED)}")
    return PolicySource(synthetic_checkpoint(shape, layers), None, policy.settings, policy.options)
