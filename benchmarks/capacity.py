"""`evenstep capacity` beside a real load run. Run `python -m benchmarks.capacity --checkpoint X [FLAG ...]`.

Flags that it does not know go to `bench`, `capacity` and `serve` alike.
"""

import argparse
import asyncio
import json
import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from evenstep_client import AsyncPolicyClient, PolicyError
from evenstep_client.protocol.droid import EEF_POS, EEF_QUAT, GRIPPER, JOINTS
from evenstep_client.protocol.messages import IMAGE
from tests.support.server import Server, run_evenstep

ON_TIME_SHARE = 0.95
# The default question, in multiples of one request: enough robots that one more or less is well under 15%.
DEADLINE_REQUESTS, PERIOD_REQUESTS = 10.5, 16.5


def evenstep(*arguments):
    done = run_evenstep(*arguments, "--json", timeout=None)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def observation(settings):
    steps, size = (settings["history_length"] + 1, 1), (settings["image_height"], settings["image_width"], 3)
    return {
        "prompt": "Put the banana in the bowl",
        IMAGE: np.random.default_rng(0).integers(0, 256, size, np.uint8),
        JOINTS: np.tile([0.0, -0.6, 0.0, -2.5, 0.0, 1.9, 0.0], steps),
        GRIPPER: np.zeros(steps),
        EEF_POS: np.tile([0.4, 0.0, 0.4], steps),
        EEF_QUAT: np.tile([1.0, 0.0, 0.0, 0.0], steps),
    }


async def on_time_share(address, request, robots, period, deadline, rounds, staggered):
    """Robots ask on schedule, whatever became of earlier requests, and a deadline runs from the scheduled moment."""

    async def ask(client, at):
        await asyncio.sleep(at - time.perf_counter())
        try:
            await client.infer(request, timeout=max(at + deadline - time.perf_counter(), 0.001))
        except PolicyError:
            return False
        return time.perf_counter() <= at + deadline

    clients = [AsyncPolicyClient(address) for _ in range(robots)]
    await asyncio.gather(*(client.wait_until_ready(30) for client in clients))
    await clients[0].infer(request)
    # Bursts are independent once the last one's deadline has passed, so the idle rest of the period is left out.
    gap, start = period if staggered else min(period, deadline * 1.1), time.perf_counter() + 0.05
    offsets = [staggered * period * index / robots for index in range(robots)]
    moments = [(client, turn * gap + at) for turn in range(rounds) for client, at in zip(clients, offsets, strict=True)]
    outcomes = await asyncio.gather(*(ask(client, start + at) for client, at in moments))
    await asyncio.gather(*(client.close() for client in clients))
    # A queue that grows takes a while to make anyone late, so only the second half of a staggered run counts.
    return np.mean(outcomes[staggered * len(outcomes) // 2 :])


def most_robots(share_for, guess):
    """The count that passes while one more fails. A count's share also hints at where to look next."""
    passed, failed, robots = 0, math.inf, max(guess, 1)
    while failed - passed > 1:
        share = share_for(robots)
        print(f"  {robots} robots: {share:.0%} on time", flush=True)
        if share >= ON_TIME_SHARE:
            passed, robots = robots, robots + max(1, robots - guess)
        else:
            failed, robots = robots, round(robots * share / ON_TIME_SHARE)
        robots = max(passed + 1, min(robots, failed - 1))
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--replan-hz", type=float, help=f"Default: once in the time of {PERIOD_REQUESTS} requests.")
    parser.add_argument("--deadline-ms", type=float, help=f"Default: the time of {DEADLINE_REQUESTS} requests.")
    parser.add_argument("--rounds", type=int, default=10, help="Requests from each robot in one trial.")
    chosen, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        table, flags = Path(folder, "costs.json"), ["--cache-dir", Path(folder, "cache"), *flags]
        request = observation(evenstep("bench", *flags, "--save", table, "--repeats", 20)["policy"]["settings"])
        flags += ["--costs", table]
        one = evenstep("capacity", *flags)["request_s"]
        period = 1 / chosen.replan_hz if chosen.replan_hz else PERIOD_REQUESTS * one
        deadline = chosen.deadline_ms / 1000 if chosen.deadline_ms else DEADLINE_REQUESTS * one
        answer = evenstep("capacity", *flags, "--replan-hz", 1 / period, "--deadline-ms", deadline * 1000)
        print(json.dumps(answer))
        with Server(*flags, timeout=3600) as server:
            for name, key, staggered in (("at once", "robots", False), ("staggered", "robots_if_staggered", True)):

                def share_for(robots, staggered=staggered):
                    trial = server.grpc_address, request, robots, period, deadline, chosen.rounds, staggered
                    return asyncio.run(on_time_share(*trial))

                real = most_robots(share_for, answer[key])
                ratio = answer[key] / real if real else math.nan
                print(f"{name}: capacity says {answer[key]} robots, the load run {real}; ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
