"""A server swaps or stops only on a signal that someone meant, and says what a swap leaves unchanged."""

import os
import signal
import sys

import pytest

from tests.support import sleeping
from tests.support.server import Server

pytestmark = pytest.mark.slow

SWAP = r"swap(ped| failed)"


def after(prelude):
    """A server's command, in a process that runs `prelude` first."""
    code = f"import os, signal, sys\n{prelude}\nos.execv(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", code, *sleeping.command(1, 0)]


def test_signals_that_were_ignored_at_the_start_stay_ignored():
    ignored = (signal.SIGHUP, signal.SIGINT)
    with Server(command=after(f"for n in {list(map(int, ignored))}: signal.signal(n, signal.SIG_IGN)")) as server:
        for number in ignored:
            server.process.send_signal(number)
        assert server.get("/readyz")[0] == 200 and "swap: loading" not in server.log
        server.process.send_signal(signal.SIGUSR1)
        server.wait_for_log(SWAP)
        assert "stopping" not in server.log
    assert server.log.count("swap: loading") == 1 and server.process.returncode == 0


def test_closing_a_servers_terminal_swaps_nothing():
    window, terminal = os.openpty()
    with Server(command=after(f"os.set_inheritable(os.open({os.ttyname(terminal)!r}, os.O_RDWR), True)")) as server:
        server.process.send_signal(signal.SIGHUP)
        server.wait_for_log(SWAP)
        os.close(terminal)
        os.close(window)
        server.wait_for_log("SIGHUP is ignored, because this server's terminal has closed")
        assert server.get("/readyz")[0] == 200
    assert server.log.count("swap: loading") == 1


def test_a_swap_names_the_settings_that_need_a_restart(tmp_path):
    (config := tmp_path / "evenstep.toml").write_text('num-steps = 2\nshift = 3\non-limit = "clamp"')
    with Server(command=sleeping.command(1, 0), env={"EVENSTEP_CONFIG": str(config)}) as server:
        config.write_text('num_steps = 4\nshift = 3\ntoken = "sesame"')
        server.process.send_signal(signal.SIGUSR1)
        assert server.wait_for_log("need a restart: (.*)\n")[1] == "num-steps, on-limit, token"
        config.write_text("num-steps =")
        server.process.send_signal(signal.SIGUSR1)
        server.wait_for_log("a restart would fail: .* is not TOML")
        assert server.get("/readyz")[0] == 200 and "sesame" not in server.log
