"""Puts policies into service: the first, and each one that replaces it while requests go on."""

import asyncio
import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from evenstep_engines.events import Observer
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_service.allocator import return_freed_memory
from evenstep_service.core import Core
from evenstep_service.metrics import CountingObserver, Metrics
from evenstep_service.source import PolicySource
from evenstep_service.terminal import StartupProgress, one_line

if TYPE_CHECKING:
    from evenstep_engines.startup import LoadedPolicy

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Robots read these once, and would misread the new policy's actions if they changed.
_FIXED_WHILE_SERVING = (
    "action_space",
    "conditioning_fps",
    "action_chunk_size",
    "domain_name",
    "history_length",
    "use_state",
)


class Loader:
    def __init__(self, core: Core, source: PolicySource, metrics: Metrics) -> None:
        self._core, self._source, self._metrics = core, source, metrics
        self._thread: threading.Thread | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    async def load_first(self) -> None:
        with StartupProgress() as display:
            loaded = await self._in_background(lambda: self._load(self._source, display))
        return_freed_memory()
        self._core.install(loaded)

    async def swap(self) -> None:
        """Loads the checkpoint again. Whatever goes wrong, the old policy goes on serving."""
        old = self._core.current()
        logger.info("swap: loading the checkpoint again")
        try:
            new = await self._in_background(lambda: self._load_successor(old))
        except Exception as error:
            cause = one_line(str(error) or type(error).__name__)
            unexpected = None if isinstance(error, EvenstepError | MemoryError) else error
            self._metrics.swaps.labels("failed").inc()
            logger.error("swap failed, still serving %s: %s", old.fingerprint, cause, exc_info=unexpected)
        else:
            self._core.install(new)
            self._metrics.swaps.labels("ok").inc()
            logger.info("swapped from %s to %s", old.fingerprint, new.fingerprint)
            return
        self._core.scheduler.check_device(old.graphs.engine)
        self._core.scheduler.call_when_idle(gc.collect)  # the traceback held whatever had been loaded
        self._core.scheduler.call_when_idle(return_freed_memory)

    def _load_successor(self, old: "LoadedPolicy") -> "LoadedPolicy":
        from evenstep_engines.memory import require_host_memory
        from evenstep_engines.recipe import chosen_settings
        from evenstep_policy.checkpoint import Checkpoint, open_checkpoint

        source = self._source
        checkpoint = source.checkpoint
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = open_checkpoint(checkpoint, source.revision)
        settings = chosen_settings(checkpoint, source.settings)
        for name in _FIXED_WHILE_SERVING:
            before, after = getattr(old.policy.settings, name), getattr(settings, name)
            if before != after:
                raise SettingsError(f"{name} would change from {before} to {after} under running robots; restart")
        if old.graphs.device.type == "cpu":
            require_host_memory(checkpoint, old.graphs.dtype.itemsize)
        # Under `auto`, a failing engine would otherwise put a slower backend in the place of a sound one.
        options = replace(source.options, backend=old.backend)
        return self._load(replace(source, checkpoint=checkpoint, options=options), StartupProgress())

    def _load(self, source: PolicySource, display: Observer) -> "LoadedPolicy":
        observer = CountingObserver(self._metrics, display)
        return source.load(observer, on_device=lambda work: self._core.scheduler.call_when_idle(work).result())

    async def _in_background(self, work: Callable[[], T]) -> T:
        """On a daemon thread: an executor's would hold up shutdown for as long as a build takes."""
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        self._thread = threading.Thread(target=run, name="loader", daemon=True)
        self._thread.start()
        return await asyncio.wrap_future(result)
