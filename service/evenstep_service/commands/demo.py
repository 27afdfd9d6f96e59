"""`evenstep demo`"""

import itertools
import json
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_service.commands._shared import Limits, OnLimit, refuse_policy_flags, writing
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import DEMO, PolicyFlags, flag, flag_name, with_flags
from evenstep_service.config.options import ServingOptions
from evenstep_service.config.signals import STOP, heeded
from evenstep_service.config.source import PolicySource
from evenstep_service.frontends.sockets import MAX_CONNECTIONS
from evenstep_service.local_server import local_server
from evenstep_service.observability.terminal import one_line

if TYPE_CHECKING:
    from evenstep_sim.episodes import Conditions, Episode
    from evenstep_sim.report import Report

_DEFAULT_EPISODES = 20
_MAX_DELAY_MS = 10_000  # a whole episode


@with_flags("--checkpoint --preset --backend")
def demo(
    policy: PolicyFlags,
    credentials: Credentials,
    prompt: Annotated[str | None, flag("A task that names one of red, green and blue. Default: varied.")] = None,
    episodes: Annotated[int | None, flag(f"How many, over all robots. Default: {_DEFAULT_EPISODES}.", min=1)] = None,
    forever: Annotated[bool, flag("Run until stopped, through server restarts.", "--forever")] = False,
    seed: Annotated[int, flag("Of the first scene; the others count up from it.", min=0)] = 0,
    server: Annotated[str | None, flag("Use the server at HOST:PORT (gRPC) or ws[s]://HOST:PORT (OpenPI).")] = None,
    metrics_url: Annotated[str | None, flag("With --server, its /metrics, for the recompile count.")] = None,
    robots: Annotated[int, flag("How many run at once, each on its own connection.", min=1, max=MAX_CONNECTIONS)] = 1,
    controller: Annotated[str, flag("wait, runner (ChunkRunner), committed or guided.")] = "runner",
    delay_ms: Annotated[int, flag("Added to each round trip.", min=0, max=_MAX_DELAY_MS)] = 0,
    realtime: Annotated[bool, flag("Tick at 15 Hz, so that true latency counts.", "--realtime")] = False,
    output: Annotated[Path, flag("The folder for demo.gif and latency.png.")] = Path("evenstep-demo"),
    pictures: Annotated[bool, flag("Write the animation and the plot.")] = True,
    limits: Limits = None,
    on_limit: OnLimit = None,
    as_json: Annotated[bool, flag("Print JSON instead of text.", "--json")] = False,
) -> None:
    """Watch a simulated robot obey sentences. Starts a server with the demo policy, unless given --server."""
    from evenstep_sim.connection import read_recompiles
    from evenstep_sim.episodes import Conditions

    conditions = Conditions(controller, delay_ms, realtime, prompt)
    _check_conditions(conditions)
    refuse_policy_flags(policy, server)
    _check_server(server, metrics_url)
    if forever and episodes is not None:
        raise SettingsError("got --forever and --episodes; pass one of them")
    if pictures:
        with writing("--output", output):  # now, so that a bad folder does not cost the run
            output.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=output).close()
    total, access = None if forever else episodes or _DEFAULT_EPISODES, credentials.client_arguments()
    with ExitStack() as stack:
        if server is None:
            source = replace(policy, checkpoint=policy.checkpoint or (None if policy.names.asked else DEMO)).source()
            _check_robot(source)
            serving = _serving_options(limits=limits, on_limit=on_limit)
            own, _ = stack.enter_context(local_server(source, access["token"], serving))
            server, metrics_url, access = own.grpc, own.metrics, {"token": access["token"]}  # on loopback, without TLS
        elif (name := policy.name_on_server()) and "://" in server:
            server = f"{server.rstrip('/')}/policies/{name}"
        elif name:
            access["policy"] = name
        report = _run(server, access, conditions, seed, total, robots)
        recompiles = None if metrics_url is None else read_recompiles(metrics_url)
    if metrics_url is not None and recompiles is None:
        _say(f"warning: could not read evenstep_recompiles_total from {metrics_url}")
    files = _write_pictures(output, report, recompiles) if pictures and report.episodes else {}
    summary = report.summary() | {"recompiles": recompiles, "animation": None, "plot": None} | files
    typer.echo(json.dumps(summary) if as_json else _in_words(summary))
    if total is not None and report.episodes < total:
        raise EvenstepError(f"stopped after {report.episodes} of {total} episodes")


def _check_conditions(conditions: "Conditions") -> None:
    from evenstep_sim.controllers import CONTROLLERS
    from evenstep_sim.env import named_colour

    if conditions.controller not in CONTROLLERS:
        raise SettingsError(f"--controller: got {conditions.controller!r:.80}, need one of {', '.join(CONTROLLERS)}")
    if conditions.prompt is not None:
        try:
            named_colour(conditions.prompt)
        except ValueError as error:
            raise SettingsError(f"--{error}") from None


def _check_server(server: str | None, metrics_url: str | None) -> None:
    if server is None and metrics_url is not None:
        raise SettingsError("--metrics-url goes with --server; the demo knows its own server's")
    if server is not None and not (server.startswith(("ws://", "wss://")) if "://" in server else server.strip()):
        raise SettingsError(f"--server: got {server!r:.80}, need HOST:PORT for gRPC or ws://HOST:PORT for OpenPI")
    if metrics_url is not None and not metrics_url.startswith(("http://", "https://")):
        raise SettingsError(f"--metrics-url: got {metrics_url!r:.80}, need a URL such as http://127.0.0.1:9464/metrics")


def _check_robot(source: PolicySource) -> None:
    from evenstep_policy.robots.choice import choose_robot
    from evenstep_sim import DEMO_CHECKPOINT

    stored: Mapping[str, Any] = {}
    if source.checkpoint != str(DEMO_CHECKPOINT):
        from evenstep_policy.cosmos3.checkpoint import as_cosmos3  # imports torch

        stored = as_cosmos3(source.open(), "the demo").stored_settings
    if robot := choose_robot(stored, source.settings):
        need = "try it with `evenstep infer`, or leave out --robot and --checkpoint"
        raise SettingsError(f"the demo simulates DROID's Panda alone, and this policy drives {robot.name}; {need}")


def _serving_options(**flags: str | None) -> ServingOptions:
    """Its server also obeys the variables of `serve`, such as EVENSTEP_RECORD.

    Not the `--config` file's `record`: a demo must not evict real recordings.
    """

    def read(serving: ServingOptions) -> ServingOptions:
        return serving

    parser = typer.Typer()
    parser.command()(with_flags()(read))
    return parser([f"{flag_name(name)}={value}" for name, value in flags.items() if value], standalone_mode=False)


def _run(
    server: str, access: dict[str, Any], conditions: "Conditions", seed: int, total: int | None, robots: int
) -> "Report":
    from evenstep_sim.connection import SERVER_ERRORS, open_policy
    from evenstep_sim.fleet import run_fleet
    from evenstep_sim.report import Report

    report, is_down = Report(), Event()

    def on_episode(episode: "Episode") -> None:
        is_down.clear()
        report.add(episode)
        count = f"{report.episodes}/{total}" if total else report.episodes
        outcome = "reached" if episode.success else "MISSED"
        _say(f"episode {count}: {outcome}, {episode.seconds:.1f} s: {episode.prompt}")

    def on_outage(error: Exception) -> None:
        if not is_down.is_set():
            is_down.set()
            _say(f"waiting for {server}: {error}")

    seeds = itertools.islice(itertools.count(seed), total)
    connect = partial(open_policy, server, **access)
    try:
        with _stop_on_signal() as stop:
            run_fleet(connect, seeds, conditions, robots, stop, on_episode, None if total else on_outage)
    except (*SERVER_ERRORS, OSError, ValueError) as error:  # also a bad PEM file, or actions unfit for this arm
        raise EvenstepError(f"server {server}: {error}") from None
    return report


@contextmanager
def _stop_on_signal() -> Iterator[Event]:
    stop = Event()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in heeded(*STOP)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _write_pictures(folder: Path, report: "Report", recompiles: int | None) -> dict[str, str]:
    from evenstep_sim.animation import write_animation
    from evenstep_sim.plot import write_plot

    _say("drawing the animation and the plot")
    animation, plot = folder / "demo.gif", folder / "latency.png"
    with writing("--output", folder):
        write_animation(animation, report.first_episodes)
        write_plot(plot, report.calls, recompiles)
    return {"animation": str(animation), "plot": str(plot)}


def _in_words(summary: dict[str, Any]) -> str:
    rows = {"success": f"{summary['successes']} of {summary['episodes']}"}
    if summary["successes"]:
        rows["success"] += f" ({summary['success_rate']:.0%}), in {summary['mean_seconds_to_success']:.1f} s on average"
    if summary["latency_ms"]["p50"] is not None:
        rows["latency"] = ", ".join(f"{rank} {value:.0f} ms" for rank, value in summary["latency_ms"].items())
    rows["requests"] = f"{summary['requests']}, of which {summary['failed_requests']} failed"
    rows["idle ticks"] = str(summary["idle_ticks"])
    rows["recompiles"] = "unknown; see --metrics-url" if summary["recompiles"] is None else str(summary["recompiles"])
    rows |= {name: summary[name] for name in ("animation", "plot") if summary[name]}
    return "\n".join(f"{name:12}{value}" for name, value in rows.items())


def _say(text: str) -> None:
    typer.echo(one_line(text), err=True)
