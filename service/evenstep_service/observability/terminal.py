"""What commands show: tables, and progress as bars on a terminal and plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from evenstep_engines.observer import Observer

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5


def one_line(text: str) -> str:
    """Escapes line breaks and control characters, so that a user's text cannot forge a line or drive a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=0)
    for heading in headings:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    Console(width=200, markup=False).print(table)  # a narrow terminal should wrap lines, not cut digits off


class StartupProgress(Observer):
    """Shows the phases of start-up: as bars within its `with` block on a terminal, and otherwise in the log."""

    def __init__(self) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self._bars = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        self._tasks: dict[str, TaskID] = {}
        self._logged_at: dict[str, float] = {}

    def __enter__(self) -> "StartupProgress":
        if sys.stderr.isatty():
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.live.stop()

    def progress(self, phase: str, done: int, total: int) -> None:
        if self._bars.live.is_started:
            if phase not in self._tasks:
                self._tasks[phase] = self._bars.add_task(phase)
            self._bars.update(self._tasks[phase], completed=done, total=total)
        elif done == total or time.monotonic() - self._logged_at.get(phase, float("-inf")) >= _SECONDS_BETWEEN_LINES:
            self._logged_at[phase] = time.monotonic()
            logger.info("%s: %d of %d", phase, done, total)
