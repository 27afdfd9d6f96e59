"""`evenstep cache list` and `evenstep cache prune`"""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenstep_engines.options import EngineOptions
from evenstep_service.commands._shared import check_finite, print_columns
from evenstep_service.config.command import Command
from evenstep_service.config.flags import flag, option
from evenstep_service.observability.terminal import one_line

if TYPE_CHECKING:
    from evenstep_engines.cache.prune import Item

app = typer.Typer(help="List and prune stored engines.", no_args_is_help=True, rich_markup_mode=None)

CacheDir = Annotated[
    Path | None, option("cache_dir", "Where engines are kept. Default: evenstep in $XDG_CACHE_HOME or ~/.cache.")
]

_LISTING_VERSION = 1
_SECONDS_A_DAY = 86400


@app.command("list", cls=Command)
def list_entries(
    cache_dir: CacheDir = None,
    as_json: Annotated[bool, flag("Print JSON, with each engine's whole identity.", "--json")] = False,
) -> None:
    """List stored engines, and builds that failed. Checks each engine against its checksums."""
    from evenstep_engines.cache.prune import list_items

    folder = _folder(cache_dir)
    items = list_items(folder)
    if as_json:
        typer.echo(json.dumps({"version": _LISTING_VERSION, "entries": [_record(item) for item in items]}, indent=2))
        return
    if items:
        print_columns([["ENTRY", "STATE", "PARITY", "PRECISION", "SIZE", "LAST USED", "CHECKPOINT"], *map(_row, items)])
    for item in items:
        if item.problem:
            typer.echo(one_line(f"{item.path.name}: {item.problem}"))
    typer.echo(one_line(f"{_size(sum(item.size_bytes for item in items))} of engines in {folder}"))


# These flags read no environment variable: a leftover one must not widen what is deleted.
@app.command("prune", cls=Command)
def prune_entries(
    cache_dir: CacheDir = None,
    everything: Annotated[bool, flag("Remove everything that the cache has stored.", "--all")] = False,
    older_than: Annotated[
        float | None, flag("Also remove engines unused for this long, and older failures.", metavar="DAYS")
    ] = None,
    dry_run: Annotated[bool, flag("Only print what would be removed.", "--dry-run")] = False,
) -> None:
    """Remove damaged and superseded engines, and what killed builds left behind."""
    from evenstep_engines.cache.prune import prune

    check_finite("--older-than", older_than)
    unused_seconds = None if older_than is None else older_than * _SECONDS_A_DAY
    folder, freed = _folder(cache_dir), 0
    for item, removed in prune(folder, everything, unused_seconds, dry_run):
        name = item.path.relative_to(folder)
        if removed:
            freed += item.size_bytes
            typer.echo(f"{'would remove' if dry_run else 'removed'} {name} ({item.state}, {_size(item.size_bytes)})")
        else:
            typer.echo(f"kept {name}: another process is using it")
    typer.echo(f"{'would free' if dry_run else 'freed'} {_size(freed)}")


def _folder(cache_dir: Path | None) -> Path:
    return EngineOptions(cache_dir=cache_dir and cache_dir.expanduser()).cache_folder


def _record(item: "Item") -> dict[str, Any]:
    manifest, described = item.manifest, item.manifest or item.failure
    return {
        "name": item.path.name,
        "path": str(item.path),
        "state": item.state,
        "problem": item.problem,
        "parity": item.parity,
        "size_bytes": item.size_bytes,
        "created": manifest and manifest.created,
        "last_used": datetime.fromtimestamp(item.last_used, UTC).isoformat(timespec="seconds"),
        "source": described and described.source,
        "identity": described and described.identity,
    }


def _row(item: "Item") -> list[str]:
    described = item.manifest or item.failure
    precision, source = (described.identity.get("precision"), described.source) if described else ("-", "-")
    used = f"{datetime.fromtimestamp(item.last_used):%Y-%m-%d %H:%M}"
    cells = [item.path.name, item.state, item.parity, precision, _size(item.size_bytes), used, source]
    return [one_line(str(cell)) for cell in cells]


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.1f} MiB"
