"""Prints the demo policy's success with its controls, with each controller under delay, at 1 kHz and with presets."""

import argparse
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from evenstep_client import PolicyClient
from evenstep_sim.cameras import VIEW_KEYS
from evenstep_sim.connection import open_policy
from evenstep_sim.controllers import CONTROLLERS, Policy
from evenstep_sim.env import named_colour
from evenstep_sim.episodes import Conditions, Episode, run_episode
from evenstep_sim.report import Report
from evenstep_sim.scene import COLOURS
from evenstep_sim.servo import run_trial

FIRST_SEED = 1000  # apart from the scenes that `evenstep demo` shows
CALIBRATION_SCENES = 4
DELAYS_MS = (0, 200, 600)
Observation = dict[str, Any]


class Misled:
    """Changes what the policy is told, while the simulator still judges by the true sentence."""

    def __init__(self, policy: Policy, change: Callable[[Observation], Observation]) -> None:
        self._policy, self._change = policy, change

    def infer(self, observation: Observation) -> Mapping[str, Any]:
        # Without its warnings, or the runner would hold on blank images and the policy would not be judged.
        return {**self._policy.infer(self._change(observation)), "warnings": ""}


def another_block(observation: Observation) -> Observation:
    colours, named = list(COLOURS), named_colour(observation["prompt"])
    return observation | {
        "prompt": observation["prompt"].replace(f" {named} ", f" {colours[colours.index(named) - 1]} ")
    }


def blank_image(observation: Observation) -> Observation:
    return observation | {key: np.zeros_like(observation[key]) for key in VIEW_KEYS}


def measure(policy: Policy, scenes: int, conditions: Conditions) -> dict[str, Any]:
    return summary_of(run_episode(policy, seed, conditions) for seed in range(FIRST_SEED, FIRST_SEED + scenes))


def summary_of(episodes: Iterable[Episode]) -> dict[str, Any]:
    report = Report()
    for episode in episodes:
        report.add(episode)
    return report.summary()


def print_success(policy: Policy, openpi_url: str, scenes: int) -> None:
    from openpi_client.websocket_client_policy import WebsocketClientPolicy  # type: ignore[import-untyped]

    os.environ["no_proxy"] = "*"  # the server is on this machine, and openpi-client has no option to say so
    print("| Condition | Success |\n|---|---|")
    for name, make in {
        "gRPC": lambda: policy,
        "openpi-client": lambda: WebsocketClientPolicy(openpi_url),
        "gRPC, another block's sentence": lambda: Misled(policy, another_block),
        "gRPC, blank picture": lambda: Misled(policy, blank_image),
    }.items():
        print(f"| {name} | {measure(make(), scenes, Conditions())['successes']} of {scenes} |", flush=True)


def print_delays(policy: Policy, scenes: int) -> None:
    """The jerk is the mean of the scenes' means. Its change is from the plain runner's on the same scenes."""
    heads = ["Delay", "Controller", "Success", "Time to success", "Idle ticks", "Largest jump", "Jerk", "Change"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    seeds = range(FIRST_SEED, FIRST_SEED + scenes)
    for delay in DELAYS_MS:
        runs = {name: [run_episode(policy, seed, Conditions(name, delay)) for seed in seeds] for name in CONTROLLERS}
        jerks = {name: np.array([np.mean(each.seam_jerks()) for each in runs[name]]) for name in CONTROLLERS}
        for controller, episodes in runs.items():
            found, change = summary_of(episodes), jerks[controller] - jerks["runner"]
            seconds = f"{found['mean_seconds_to_success']:.2f} s" if found["successes"] else "none"
            cells = [f"{delay} ms", f"`{controller}`", f"{found['successes']} of {scenes}", seconds]
            cells += [f"{found['idle_ticks'] / scenes:.1f}", f"{found['max_seam_jump_rad']:.3f} rad"]
            cells.append(f"{jerks[controller].mean():.1f} rad/s³")
            cells.append(f"{change.mean():+.1f} ± {2 * change.std(ddof=1) / scenes**0.5:.1f}")  # two standard errors
            print(f"| {' | '.join(cells)} |", flush=True)


def print_servo(client: PolicyClient, scenes: int) -> None:
    """Each figure but the success and the distance's 99th percentile is the worst of its scenes."""
    heads = ["Delay", "Success", "Speed", "Acceleration", "Jerk", "New sentence", "Fade", "Idle", "Stop", "From rows"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    robot = client.info()["robot"]
    for delay in DELAYS_MS:
        trials = [run_trial(client, robot, FIRST_SEED + scene, delay) for scene in range(scenes)]
        errors = np.concatenate([each.row_errors for each in trials])
        cells = [f"{delay} ms", f"{sum(each.success for each in trials)} of {scenes}"]
        cells += [f"{peak:.0%}" for peak in np.max([each.peaks for each in trials], 0)]
        cells += map(str, np.max([(each.sentence_ticks, each.fade_ticks, each.idle_ticks) for each in trials], 0))
        cells.append(f"{max(each.stop_seconds for each in trials):.2f} s")
        cells.append(f"{np.percentile(errors, 99):.3f}, {errors.max():.3f} rad")
        print(f"| {' | '.join(cells)} |", flush=True)


class Local:
    """The demo policy in this process. It keeps what it was asked, and each request's seed is its number."""

    def __init__(self, checkpoint: str, backend: str, preset: str | None, seen: list[Any]) -> None:
        from evenstep_engines.options import EngineOptions
        from evenstep_engines.startup.policy import load_policy
        from evenstep_service.config.flags import PRESETS, PolicyFlags

        settings, chosen = PRESETS[preset] if preset else ({}, {})
        options = EngineOptions(backend, max_rows=2, prompt_buckets=(256,), **chosen)
        source = PolicyFlags(checkpoint, None, settings, options, ()).source()
        self.policy = load_policy(source.open(), settings, options, warm=False, calibration=seen).policy
        self.asked: list[Any] = []

    def infer(self, observation: Observation) -> Mapping[str, Any]:
        from evenstep_client.protocol.openpi import request_from_dict
        from evenstep_service.messages import observation_of

        self.asked.append(observation_of(request_from_dict(observation)))
        return {"actions": self.policy.infer(self.asked[-1], len(self.asked) - 1).actions}


def print_presets(checkpoint: str, backend: str, presets: list[str], scenes: int) -> None:
    """FP8 is calibrated on other scenes. Errors are taken on the requests of the run without a preset."""
    exact = Local(checkpoint, backend, None, [])
    for seed in range(CALIBRATION_SCENES):
        run_episode(exact, seed, Conditions())
    seen, exact.asked = exact.asked, []
    print("| Preset | Action error: median, worst | Success | Time to success |\n|---|---|---|---|")
    for preset in (None, *presets):
        local = Local(checkpoint, backend, preset, seen) if preset else exact
        found, error = measure(local, scenes, Conditions()), ""
        answers = np.array([local.policy.infer(each, seed).actions for seed, each in enumerate(exact.asked)])
        if preset is None:
            expected = answers
        else:
            errors = np.abs(answers - expected).max((1, 2))
            error = f"{np.median(errors):.3f}, {errors.max():.3f} in {len(errors)} chunks"
        seconds = f"{found['mean_seconds_to_success']:.2f} s" if found["successes"] else "none"
        print(f"| {preset} | {error} | {found['successes']} of {scenes} | {seconds} |", flush=True)


def main() -> None:
    from evenstep_engines.options import EngineOptions
    from evenstep_service.config.flags import DEMO, PolicyFlags
    from evenstep_service.local_server import local_server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("success", "delays", "servo", "presets"))
    parser.add_argument("--scenes", type=int, help="for each row; by default 200 for success, 40 for servo, else 50")
    parser.add_argument("--checkpoint", default=DEMO)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--presets", nargs="+", default=["pruned", "fp8", "pruned-fp8", "fp8-mixed", "fp8-attention"])
    options = parser.parse_args()
    if options.table == "presets":
        print_presets(options.checkpoint, options.backend, options.presets, options.scenes or 50)
        return
    flags = PolicyFlags(options.checkpoint, None, {}, EngineOptions(options.backend), ())
    with local_server(flags.source()) as (server, _), open_policy(server.grpc, None) as policy:
        if options.table == "success":
            print_success(policy, server.openpi, options.scenes or 200)
        elif options.table == "servo":
            with PolicyClient(server.grpc) as client:
                print_servo(client, options.scenes or 40)
        else:
            print_delays(policy, options.scenes or 50)


if __name__ == "__main__":
    main()
