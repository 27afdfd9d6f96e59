"""Which signals a process may act on, going by how it was started."""

import os
import signal

STOP = (signal.SIGTERM, signal.SIGINT)
RELOAD = (signal.SIGHUP, signal.SIGUSR1)


def heeded(*numbers: signal.Signals) -> list[signal.Signals]:
    """Leaves out those that are ignored, as SIGHUP is under nohup. Ask before anything has set a handler."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def has_terminal() -> bool:
    """Says whether this process has a controlling terminal, which it loses when that is closed."""
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
