"""Decides which kernels serve: those that were pinned, or else the fastest that have proved right on this GPU."""

import json
import logging
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from evenstep_engines.backends import cuda
from evenstep_engines.build_spec import PolicyBuildSpec
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.kernel_names import (
    AUTO,
    FP8_ATTENTION,
    FP8_ATTENTIONS,
    TRADES,
    Kernels,
    attention_in,
    kernels_text,
    ordered,
    parse_kernels,
)
from evenstep_engines.observer import Observer
from evenstep_engines.startup.kernel_trials import Trial, candidate_kernels, fastest, time_kernels, unsupported_reason
from evenstep_engines.store import KERNELS_FOLDER, MALFORMED, digest, lock_of, read_versioned, write_whole
from evenstep_policy.errors import SettingsError

logger = logging.getLogger(__name__)

# Raise this when the format or the candidates' code changes: they are then timed again.
CHOICE_VERSION = 2

Choice = dict[str, Any]  # as its file holds it


def kernels_in(build: PolicyBuildSpec) -> Kernels:
    return ordered(name for spec in build.specs for name in spec.kernels)


def with_asked_kernels(build: PolicyBuildSpec) -> PolicyBuildSpec:
    """Adds the kernels that the options ask for, and refuses those that cannot run."""
    asked = kernels = build.options.asked_kernels
    if FP8_ATTENTION in asked and not attention_in(asked):
        kernels = ordered([*asked, *FP8_ATTENTIONS.get(build.backend.name, ())[:1]])
    build = _with_kernels(build, kernels) if kernels else build
    for name in asked:
        if reason := unsupported_reason(name, _timed_spec(build), build.backend):
            raise SettingsError(f"cannot use {name}: {reason}")
    return build


def with_chosen_kernels(build: PolicyBuildSpec, observer: Observer, may_time: bool) -> PolicyBuildSpec:
    """Adds the stored choice, or times the candidates and stores one. Returns `build` itself if that adds nothing."""
    if not _has_a_choice(build):
        return build
    choice = _read_choice(build)
    if choice is None and may_time and build.options.build and build.options.costs is None:
        try:
            choice_path(build).parent.mkdir(parents=True, exist_ok=True)
            with lock_of(choice_path(build)):  # a replica that waits here finds the winner
                choice = _read_choice(build, logging.DEBUG) or _make_choice(build, observer)
        except OSError as error:
            logger.warning("using the default kernels, since %s cannot be made: %s", choice_path(build), error)
    if choice is None or not (kernels := parse_kernels(choice["kernels"])):
        return build
    if (reason := choice["rejected"].get(digest(build.identities))) is not None:
        logger.info("not using kernels %s, which failed with this policy: %s", choice["kernels"], reason)
        return build
    # Nobody asked for these kernels, so not even `--parity warn` lets them past the gate.
    options = replace(build.options, parity="enforce")
    return replace(_with_kernels(build, ordered([*kernels_in(build), *kernels])), options=options)


def reject_choice(base: PolicyBuildSpec, reason: str) -> None:
    """Stores that the default kernels serve this policy. Others keep the choice, since the weights may be to blame."""
    if choice := _read_choice(base):
        choice["rejected"][digest(base.identities)] = reason
        with suppress(OSError):  # the next start then tries them again
            write_whole(choice_path(base), json.dumps(choice, indent=1))


def choice_path(build: PolicyBuildSpec) -> Path:
    return build.options.cache_folder / KERNELS_FOLDER / f"{digest(_conditions(build))[:20]}.json"


def _conditions(build: PolicyBuildSpec) -> dict[str, Any]:
    """Lists what decides the choice. The weights do not, so a swap or a second policy finds it."""
    spec = _timed_spec(build)
    assert spec.kernel_sizes
    return {
        "device": build.backend.device_name(),
        "driver": cuda.driver_version(),
        "libraries": build.backend.version(),
        "precision": spec.precision,
        "sizes": asdict(spec.kernel_sizes),
        "candidates": candidate_kernels(spec, build.backend),
    }


def _timed_spec(build: PolicyBuildSpec) -> GraphSpec:
    """Returns the first graph that takes kernels, or else one for which none is a candidate."""
    return next((spec for spec in build.specs if spec.kernel_sizes), build.specs[0])


def _has_a_choice(build: PolicyBuildSpec) -> bool:
    spec = _timed_spec(build)
    is_open = build.options.kernels == AUTO and build.backend.uses_gpu and spec.precision == "bf16"
    return is_open and any(candidate_kernels(spec, build.backend).values())


def _with_kernels(build: PolicyBuildSpec, kernels: Kernels) -> PolicyBuildSpec:
    exact = tuple(name for name in kernels if name not in TRADES)  # for a graph that runs without FP8
    specs = [
        replace(spec, kernels=kernels if spec.scales else exact) if spec.kernel_sizes else spec for spec in build.specs
    ]
    return replace(build, specs=specs)


def _make_choice(build: PolicyBuildSpec, observer: Observer) -> Choice | None:
    logger.info("timing kernels, once for this GPU, its software and these sizes; --kernels stock starts without that")
    for path in choice_path(build).parent.glob("*.json"):
        if read_versioned(path, 1):  # named after the weights, so `_read_choice` misses it
            logger.info("ignoring the choice of kernels in %s: version 1 timed other kernels", path)
    conditions, trials = _conditions(build), list[Trial]()
    candidates = conditions["candidates"].values()
    with closing(time_kernels(_timed_spec(build), build.backend)) as timed:
        for trial in timed:
            trials.append(trial)
            outcome = trial.problem or f"{1000 * (trial.seconds or 0):.3f} ms, error {trial.error:.2g}"
            logger.info("%s kernel %s: %s", trial.operation, trial.name, outcome)
            observer.progress("timing kernels", len(trials), sum(map(len, candidates)))  # a stopping server ends here
            if trial.problem and any(trial.name == default for default, *_ in candidates):
                return None  # not even a default ran, which says nothing lasting about the others
    choice = {
        "version": CHOICE_VERSION,
        "conditions": conditions,
        "kernels": kernels_text(fastest(trials)),
        "trials": list(map(asdict, trials)),
        "rejected": {},  # reasons, by the digest of a policy's identities
    }
    write_whole(choice_path(build), json.dumps(choice, indent=1))
    return choice


def _read_choice(build: PolicyBuildSpec, level: int = logging.INFO) -> Choice | None:
    """Returns None if nothing is stored, or if the file cannot be used, and then logs why."""
    path, spec = choice_path(build), _timed_spec(build)
    try:
        choice: Choice = json.loads(path.read_bytes())
        if choice["version"] != CHOICE_VERSION:
            reason = f"it has version {choice['version']}, and this release has version {CHOICE_VERSION}"
        elif any(unsupported_reason(name, spec, build.backend) for name in parse_kernels(choice["kernels"])):
            reason = f"{choice['kernels']} cannot run here"
        else:
            return choice | {"rejected": dict(choice["rejected"])}
    except FileNotFoundError:
        return None
    except (OSError, SettingsError, *MALFORMED):
        reason = "it is damaged"
    logger.log(level, "ignoring the choice of kernels in %s: %s", path, reason)
    return None
