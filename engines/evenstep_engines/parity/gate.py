"""Decides whether engines may serve, from their stored verdicts where there are any."""

from collections.abc import Mapping, Sequence

from evenstep_engines.backends.base import Engine
from evenstep_engines.cache import Entry
from evenstep_engines.digests import digest
from evenstep_engines.errors import ParityError
from evenstep_engines.events import Observer, OnDevice
from evenstep_engines.parity.compare import compare
from evenstep_engines.parity.verdict import VERDICT_FILE, Verdict, read_verdict, write_verdict
from evenstep_engines.recipe import Recipe


def judge(
    recipe: Recipe,
    engine: Engine,
    entries: Sequence[Entry],
    observer: Observer,
    on_device: OnDevice,
    again: bool = False,
) -> dict[str, Verdict]:
    """A verdict for each graph. `again` ignores those that are stored."""
    # Inside the engine's own folder, so that a rebuilt engine never inherits one.
    paths = {entry.graph: entry.path / VERDICT_FILE for entry in entries}
    verdicts: dict[str, Verdict] = {}
    for spec in recipe.specs:
        identity = recipe.identities[spec.graph]
        path = paths.get(spec.graph, recipe.options.cache_folder / "verdicts" / f"{digest(identity)[:20]}.json")
        verdict = None if again else read_verdict(path, identity)
        if verdict is None:
            verdict = compare(engine, spec, observer, on_device)
            write_verdict(path, identity, verdict)
        verdicts[spec.graph] = verdict
    return verdicts


def require_passed(recipe: Recipe, verdicts: Mapping[str, Verdict]) -> None:
    for graph, verdict in verdicts.items():
        if not verdict.passed:
            worst = verdict.worst
            raise ParityError(
                f"the {recipe.backend.name} {graph} engine failed the parity gate: error {worst.error:.2g} at "
                f"{worst.shape}, limit {worst.limit:.2g}; `evenstep verify` measures it again and prints every check"
            )
