"""A server in a child process, on free loopback ports, for as long as a command needs it."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from evenstep_policy.errors import EvenstepError
from evenstep_service.config.access import Access
from evenstep_service.config.options import Listening, ServingOptions
from evenstep_service.config.signals import heeded
from evenstep_service.config.source import PolicySet, PolicySource
from evenstep_service.observability.logs import configure_logging

if TYPE_CHECKING:
    from evenstep_service.runtime.models import ServedModel, ServedModels
    from evenstep_service.server import Addresses

_STOP_SECONDS = 20


@contextmanager
def local_server(
    source: PolicySource, token: str | None = None, options: ServingOptions | None = None
) -> Iterator[tuple["Addresses", Connection]]:
    """Enters once the server is ready. `ask` the connection a function, and the server calls it on its policy."""
    with child_process(__name__) as connection:
        yield ask(connection, (source, token, options or ServingOptions())), connection


@contextmanager
def child_process(module: str) -> Iterator[Connection]:
    """The child must end when its connection closes, which also covers a parent that is killed outright."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env={name: value for name, value in os.environ.items() if not name.startswith("EVENSTEP_")},
            stdin=subprocess.DEVNULL,
            stdout=2,  # our own stdout may be JSON
            start_new_session=True,  # Ctrl-C is for the command, which may still want the server's metrics
        )
    try:
        yield ours
    finally:
        ours.close()
        _reap(process)


def parent_connection() -> Connection:
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def ask(connection: Connection, question: Any) -> Any:
    try:
        connection.send(question)
        answer = connection.recv()
    except (EOFError, OSError):
        raise EvenstepError("a child process stopped early; its log is above") from None
    if isinstance(answer, EvenstepError):
        raise answer
    return answer


def _reap(process: subprocess.Popen[Any]) -> None:
    """For a child that leads its own session and has been told to stop. Its engine builders are in its group."""
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _serve(parent: Connection) -> None:
    from evenstep_service.server import run_server

    source, token, options = parent.recv()
    served: list[ServedModel] = []

    def on_ready(addresses: "Addresses", models: "ServedModels") -> None:
        served.append(models.get())
        parent.send(addresses)

    def answer() -> None:
        try:
            with suppress(EOFError, OSError):
                while question := parent.recv():
                    parent.send(question(served[0].as_policy().loaded))
        finally:
            if not heeded(signal.SIGTERM):
                os._exit(0)  # its only client has gone, so there is nothing to drain
            os.kill(os.getpid(), signal.SIGTERM)

    configure_logging()
    threading.Thread(target=answer, daemon=True).start()
    try:
        listening = Listening("127.0.0.1", 0, 0, 0)
        asyncio.run(run_server(PolicySet.of(source), listening, Access(token), options, on_ready=on_ready))
    except EvenstepError as error:
        parent.send(EvenstepError(str(error)))
        sys.exit(1)


if __name__ == "__main__":
    _serve(parent_connection())
