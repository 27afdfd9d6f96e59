"""The execution identity, which keys engines and timings, and the fingerprint and id, which name a policy."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from evenstep_engines.kernel_names import TRADES
from evenstep_engines.store import digest, read_versioned, try_to_store
from evenstep_policy.errors import CheckpointError
from evenstep_policy.settings import PolicySettings

if TYPE_CHECKING:
    from evenstep_engines.backends.base import Backend
    from evenstep_engines.graph_spec import GraphSpec
    from evenstep_policy.checkpoint.weights import Digests, Stamp, Weights

Identity = Mapping[str, Any]  # JSON values
_NOTE_VERSION = 2  # also part of a note's name, so that a release never reads another format
_hashed: "WeakKeyDictionary[Weights, Digests]" = WeakKeyDictionary()  # a read-only cache takes no notes


def execution_identity(spec: "GraphSpec", backend: "Backend", cache_folder: Path) -> Identity:
    """Everything that changes the bytes or the speed of one graph's engine, and nothing that does not."""
    import torch  # which `evenstep cache` does without

    identity: dict[str, Any] = {
        "graph": spec.graph,
        "backend": backend.name,
        "geometry": None,
        "weights": weights_identity(*spec.checkpoint.weights_of(spec.graph), cache_folder),
        "graph_version": None,
        "precision": spec.precision if spec.scales is None else f"fp8 in {spec.precision}",
        "calibration": None if spec.scales is None else digest(dict(spec.scales)),
        "plan": spec.profile_names,
        "backend_version": f"torch {torch.__version__}, offloaded" if spec.offloaded else backend.version(),
        "device": backend.device_name(),
    }
    identity |= {"variant": spec.variant} if spec.variant else {}
    identity |= spec.identity_fields()  # those above keep their order, in which a rebuild is explained
    identity |= {"kernels": spec.kernels} if spec.kernels else {}
    return json.loads(json.dumps(identity))  # as it will read back from a file


def tensors_digest(spec: "GraphSpec", cache_folder: Path) -> str:
    """Names what one graph reads of a checkpoint. An identity's `weights` name the whole files, which policy ids need.

    One engine serves all identities that differ only in `weights`, if they agree in this.
    """
    weights, digests = spec.weights, _file_digests(spec.weights, cache_folder)
    tensors = {name: weights.describe(name, digests) for name in spec.tensors()}
    return digest(spec.checkpoint.family, spec.dimensions, tensors)


def differing_field(stored: Identity, wanted: Identity) -> str | None:
    """The first field that differs. Whatever trusts a stored engine or timing asks this first."""
    return next((name for name in (*wanted, *stored) if stored.get(name) != wanted.get(name)), None)


def policy_fingerprint(identities: Sequence[Identity], tokenizer_digest: str, settings: PolicySettings) -> str:
    return digest(identities, tokenizer_digest, settings.as_json())[:16]


def policy_id(identities: Mapping[str, Identity], tokenizer_digest: str, settings: PolicySettings) -> str:
    """Names what clients pin: the model, its settings and all that trades accuracy, but not how or where it runs."""
    weights = sorted({identity["weights"] for identity in identities.values()})
    trades = {name: found for name, identity in identities.items() if (found := _trades(identity))}
    # Robots have stored the ids of policies that trade nothing, so nothing is added to those.
    return digest(weights, tokenizer_digest, settings.as_json(), *filter(None, [trades]))[:16]


def _trades(identity: Identity) -> dict[str, Any]:
    from evenstep_policy.graphs import PRUNED

    trades = {
        "fp8_scales": identity["calibration"],
        "kernels": [name for name in identity.get("kernels", ()) if name in TRADES],
        "unrounded_steps": identity.get("steps"),
        "kept_tokens": identity["geometry"] if identity.get("variant") == PRUNED else None,
    }
    return {name: value for name, value in trades.items() if value}


def weights_identity(weights: "Weights", config: object, cache_folder: Path) -> str:
    return digest(weights_digest(weights, cache_folder), config)


def weights_digest(weights: "Weights", cache_folder: Path) -> str:
    if is_dataclass(weights):  # generated, and so wholly described by its fields
        return digest(weights)
    from evenstep_policy.checkpoint.lora import LoraWeights  # imports torch, which `evenstep cache` does without

    files = [each["file"] for each in _file_digests(weights, cache_folder).values()]
    return digest(*files, weights.scale) if isinstance(weights, LoraWeights) else digest(*files)


def _file_digests(weights: "Weights", cache_folder: Path) -> "Digests":
    if not weights.files:
        return {}
    if weights not in _hashed:
        _hashed[weights] = {path: _noted(path, at, cache_folder / "digests") for path, at in weights.files.items()}
    return _hashed[weights]


def _noted(path: Path, opened: "Stamp", folder: Path) -> Mapping[str, str]:
    from evenstep_policy.checkpoint.weights import hash_file, stamp  # imports torch, as above

    note = folder / digest(_NOTE_VERSION, str(path), opened)
    known = read_versioned(note, _NOTE_VERSION)
    if known.get("checksum") == digest(known.get("digests")):
        return dict(known["digests"])
    try:
        result = hash_file(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    if stamp(path) != opened:
        raise CheckpointError(f"{path} changed while it was being loaded; try again once it is complete")
    content = json.dumps({"version": _NOTE_VERSION, "checksum": digest(result), "digests": result})
    try_to_store(note, content, "the next start will read the weights twice", logging.DEBUG)
    return result
