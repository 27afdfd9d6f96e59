"""Decides whether engines may serve, from their stored verdicts where those still hold."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Engine
from evenstep_engines.build_spec import BuildSpec, PolicyBuildSpec
from evenstep_engines.cache.engines import Entry
from evenstep_engines.cache.identity import Identity
from evenstep_engines.cache.verdict import VERDICT_FILE, Check, Verdict, open_verdicts, write_verdict
from evenstep_engines.errors import ParityError
from evenstep_engines.observer import Observer, OnDevice
from evenstep_engines.parity.compare import compare_graphs, compare_requests, prepare_shapes
from evenstep_engines.store import digest

logger = logging.getLogger(__name__)


def judge(
    build: BuildSpec,
    engine: Engine,
    entries: Sequence[Entry],
    observer: Observer,
    on_device: OnDevice,
    again: bool = False,
    borrowed: Collection[str] = (),
) -> dict[str, Verdict]:
    """Returns a verdict for each graph. `again` ignores those that are stored.

    One graph's shapes can spoil another's, so verdicts hold only for the engines that were measured together: all are
    trusted, or all are measured again. `borrowed` graphs run in another engine's memory and were judged there, so they
    only take part in the whole requests.
    """
    every = build.identities | {entry.graph: entry.identity for entry in entries}
    specs = [spec for spec in build.specs if spec.name not in borrowed]
    identities = {name: identity for name, identity in every.items() if name not in borrowed}
    # Inside an engine's own folder, where it has one, so that a rebuilt engine never inherits a verdict.
    folder = build.options.cache_folder / "verdicts"
    paths = {name: folder / f"{digest(identity)[:20]}.json" for name, identity in identities.items()}
    paths |= {entry.graph: entry.path / VERDICT_FILE for entry in entries}
    driver = cuda.driver_version() if engine.device.type == "cuda" else None
    card = [engine.device.index] if engine.device.index else []  # each further GPU is judged for itself
    # An identity holds only the ends of a range of buckets, and one engine serves any buckets between them.
    shapes = [str(shape) for spec in specs for shape in spec.plan.shapes(spec.name)]
    context = digest(identities, shapes, *card)[:20]
    stored = {} if again else _stored(identities, paths, context, driver)
    if stored:
        verdicts = {name: contexts[context] for name, contexts in stored.items()}
    else:
        verdicts = compare_graphs(engine, specs, observer, on_device)
        for name, verdict in verdicts.items():
            write_verdict(paths[name], identities[name], verdict, context, driver)
    if isinstance(build, PolicyBuildSpec):
        # Other settings need only the requests again.
        context += f"/{digest(build.family.settings.as_json(), build.family.tokenizer_digest)[:20]}"
        context += "".join(f"/{spec.steps}" for spec in build.specs if spec.steps)
        context += f"/{digest(every)[:20]}" if borrowed else ""
        if (whole := stored.get("denoise", {}).get(context)) is None:
            if stored:
                prepare_shapes(engine, build.specs, observer, on_device)
            whole = Verdict([*verdicts["denoise"].checks, compare_requests(build, engine, observer, on_device)])
            write_verdict(paths["denoise"], identities["denoise"], whole, context, driver)
        verdicts["denoise"] = whole
    checks: dict[str, list[Check]] = {}
    for spec in specs:  # a variant's checks count with its graph's
        checks.setdefault(spec.graph, []).extend(verdicts[spec.name].checks)
    return {graph: Verdict(each) for graph, each in checks.items()}


def require_passed(build: BuildSpec, verdicts: Mapping[str, Verdict]) -> None:
    for graph, verdict in verdicts.items():
        if verdict.passed:
            continue
        worst = verdict.worst
        failure = (
            f"the {build.backend.name} {graph} engine failed the parity gate: error {worst.error:.2g} at "
            f"{worst.shape}, limit {worst.limit:.2g}; `evenstep verify` measures it again and prints every check"
        )
        if build.options.parity != "warn":
            raise ParityError(failure)
        logger.error("SERVING ANSWERS THAT MAY BE WRONG, because of --parity warn: %s", failure)


def _stored(
    identities: Mapping[str, Identity], paths: Mapping[str, Path], context: str, driver: str | None
) -> dict[str, dict[str, Verdict]]:
    """Each graph's verdicts by context. Empty unless every graph has one for `context`."""
    stored, reasons = {}, {}
    for graph, path in paths.items():
        if (file := open_verdicts(path)) is None:
            reasons[graph] = "its verdict is damaged"
        elif reason := file.outdated(identities[graph], driver):
            reasons[graph] = reason
        elif context not in file.verdicts:
            reasons[graph] = "it has not been checked together with the engines and prompt buckets that it now has"
        else:
            stored[graph] = file.verdicts
    if not reasons:
        return stored
    for graph, path in paths.items():
        if path.exists():
            reason = reasons.get(
                graph, f"it shares memory with the {next(iter(reasons))} engine, which needs verifying"
            )
            logger.info("verifying the %s engine again: %s", graph, reason)
    return {}
