"""Decides which kernels serve: those that were pinned, or else the fastest that have proved right on this GPU."""

import json
import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import GraphSpec
from evenstep_engines.backends.kernels import obstacle
from evenstep_engines.build_spec import PolicyBuildSpec, uses_gpu
from evenstep_engines.cache.identity import execution_identity
from evenstep_engines.kernel_names import (
    AUTO,
    FP8_ATTENTION,
    FP8_ATTENTIONS,
    TRADES,
    Kernels,
    attention_in,
    kernels_of,
    kernels_text,
    ordered,
    parse_kernels,
)
from evenstep_engines.loading.child import CallFailed, Child
from evenstep_engines.loading.kernel_trials import TRIAL_SECONDS, Trial, current_gpu, measured_in, trials, winners
from evenstep_engines.loading.launch import launch
from evenstep_engines.memory import require_memory
from evenstep_engines.observer import Observer, run_here
from evenstep_engines.store import KERNELS_FOLDER, digest, lock_of, write_whole
from evenstep_policy.errors import SettingsError

logger = logging.getLogger(__name__)

# Raise this when the format, the candidates or their arithmetic change: they are then tried again.
CHOICE_VERSION = 1
_MOST_GATED = 3  # each may need a whole engine built
_GATE_SECONDS = 3600.0


def with_kernels(build: PolicyBuildSpec, kernels: Kernels) -> PolicyBuildSpec:
    """With no kernels, the identities are those that releases before this choice had."""
    exact = _without_trades(kernels)  # for a graph that runs without FP8
    specs = [replace(spec, kernels=kernels_of(spec.graph, kernels if spec.scales else exact)) for spec in build.specs]
    if [spec.kernels for spec in specs] == [spec.kernels for spec in build.specs]:
        return build
    identities = {spec.name: execution_identity(spec, build.backend, build.options.cache_folder) for spec in specs}
    return replace(build, specs=specs, identities=identities)


def kernels_in(build: PolicyBuildSpec) -> Kernels:
    return ordered(name for spec in build.specs for name in spec.kernels)


def with_asked_kernels(build: PolicyBuildSpec) -> PolicyBuildSpec:
    """With what the options ask for, and nothing that was chosen."""
    asked = kernels = build.options.asked_kernels
    if FP8_ATTENTION in asked and not attention_in(asked):
        kernels = ordered([*asked, *FP8_ATTENTIONS.get(build.backend.name, ())[:1]])
    build = with_kernels(build, kernels)
    for name in asked:
        if reason := obstacle(name, _spec(build, "denoise"), build.backend):
            raise SettingsError(f"cannot use {name}: {reason}")
    return build


def with_chosen_kernels(base: PolicyBuildSpec, observer: Observer, may_time: bool) -> PolicyBuildSpec:
    """Adds the stored choice, or makes and stores one. Returns `base` itself if there is nothing to add."""
    if not _is_open(base):
        return base
    if (kernels := _read(base)) is not None:
        return _adding(base, kernels)
    if not may_time or not base.options.build or base.options.costs is not None:
        return base
    require_memory(base.specs, uses_gpu(base.backend))
    try:
        choice_path(base).parent.mkdir(parents=True, exist_ok=True)
        with lock_of(choice_path(base)):  # a replica that waits here finds the winner
            kernels = _read(base)
            return _adding(base, _choose(base, observer) if kernels is None else kernels)
    except OSError as error:
        logger.warning("not trying faster kernels, since %s cannot be stored: %s", choice_path(base), error)
        return base


def reject_choice(base: PolicyBuildSpec, chosen: PolicyBuildSpec, reason: str) -> None:
    """Stores that the default kernels serve, since the chosen ones failed in the server."""
    _write(base, (), [Trial("all", kernels_in(chosen), problem=reason)])


def choice_path(base: PolicyBuildSpec) -> Path:
    return base.options.cache_folder / KERNELS_FOLDER / f"{digest(base.identities)[:20]}.json"


def _without_trades(kernels: Kernels) -> Kernels:
    return tuple(name for name in kernels if name not in TRADES)


def _spec(build: PolicyBuildSpec, name: str) -> GraphSpec:
    return next(spec for spec in build.specs if spec.name == name)


def _is_open(base: PolicyBuildSpec) -> bool:
    """Whether there is anything to choose."""
    can_differ = uses_gpu(base.backend) and base.backend.label in ("torch", "tensorrt")
    return can_differ and base.options.kernels == AUTO and base.specs[0].precision == "bf16"


def _adding(base: PolicyBuildSpec, kernels: Kernels) -> PolicyBuildSpec:
    """Nobody asked for these kernels, so not even `--parity warn` lets them past the gate."""
    build = with_kernels(base, ordered([*kernels_in(base), *kernels]))
    return base if build is base else replace(build, options=replace(base.options, parity="enforce"))


def _choose(base: PolicyBuildSpec, observer: Observer) -> Kernels:
    logger.info("trying faster kernels, once for this model and GPU; --kernels stock starts without that")
    tried: dict[str, list[Trial]] = {"denoise": [], "encode": []}
    with closing(Child()) as child:
        measure = measured_in(child, base.backend, lambda: TRIAL_SECONDS)
        for done, graph in enumerate(tried):
            observer.progress("trying kernels", done, len(tried))
            for trial in trials(_spec(base, graph), base.backend, measure):
                tried[graph].append(_logged(trial))
                observer.progress("trying kernels", done, len(tried))  # where a server that is stopping gives up
        observer.progress("trying kernels", len(tried), len(tried))
    every = [*tried["denoise"], *tried["encode"]]
    if any(each and each[0].problem for each in tried.values()):
        return ()  # not even the stock kernels ran, which says nothing lasting about the others
    winner: Kernels = ()
    for done, kernels in enumerate(finalists := _finalists(tried)):
        observer.progress("verifying kernels", done, len(finalists))
        try:
            with closing(Child()) as child:
                child.call(_GATE_SECONDS, pass_the_gate, _adding(base, kernels), current_gpu())
        except CallFailed as failure:
            every.append(_logged(Trial("all", kernels, problem=str(failure))))
        else:
            winner = kernels
            break
    _write(base, winner, every)
    return winner


def _finalists(tried: dict[str, list[Trial]]) -> list[Kernels]:
    """The best of both graphs together. Should that fail, the encoder may be to blame, so it goes first."""
    blocks, encoders = ([trial.kernels for trial in winners(tried[graph])] for graph in ("denoise", "encode"))
    together = [ordered([*block, *encoder]) for block in blocks[:1] or [()] for encoder in encoders]
    return [*together, *blocks][:_MOST_GATED]


def pass_the_gate(build: PolicyBuildSpec, gpu: int | None) -> None:
    """Leaves the engines, the compiled code and the verdicts in their caches, where the server finds them."""
    if gpu is not None:
        torch.cuda.set_device(gpu)
    launch(build, Observer(), True, run_here, {})[0].engine.close()


def _logged(trial: Trial) -> Trial:
    outcome = trial.problem or f"{1000 * (trial.seconds or 0):.3f} ms, error {trial.error:.2g}"
    logger.info("kernels %s for %s: %s", kernels_text(trial.kernels), trial.graph, outcome)
    return trial


def _read(base: PolicyBuildSpec) -> Kernels | None:
    """None if nothing has been chosen, or if that no longer holds."""
    try:
        stored = json.loads(choice_path(base).read_bytes())
        if stored["version"] != CHOICE_VERSION:
            reason = f"it has version {stored['version']}, and this release has version {CHOICE_VERSION}"
        elif stored["identities"] != base.identities:
            reason = "it is for other engines"
        elif stored["driver"] != (driver := cuda.driver_version()):
            reason = f"the driver changed from {stored['driver']} to {driver}"
        else:
            kernels, denoise = parse_kernels(stored["kernels"]), _spec(base, "denoise")
            if not (reason := next(filter(None, (obstacle(name, denoise, base.backend) for name in kernels)), "")):
                return kernels
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SettingsError):
        reason = "it is damaged"
    logger.info("ignoring the choice of kernels in %s: %s", choice_path(base), reason)
    return None


def _write(base: PolicyBuildSpec, kernels: Kernels, tried: Sequence[Trial]) -> None:
    content = {
        "version": CHOICE_VERSION,
        "identities": base.identities,
        "driver": cuda.driver_version(),
        "kernels": kernels_text(_without_trades(kernels)),
        "trials": list(map(asdict, tried)),
    }
    with suppress(OSError):  # the next start then tries again
        choice_path(base).parent.mkdir(parents=True, exist_ok=True)
        write_whole(choice_path(base), json.dumps(content, indent=1))
