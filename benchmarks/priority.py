"""Four robots beside a greedy client, on a policy that only sleeps.

Run `python -m benchmarks.priority [MIX ...]`. Each mix has a server of its own, and all run at once.
"""

import io
import math
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial

import numpy as np
from PIL import Image

from evenstep_client import PolicyClient, PolicyError
from evenstep_client.protocol.droid import GRIPPER, JOINTS
from evenstep_client.protocol.messages import IMAGE
from tests.support import sleeping
from tests.support.server import Server

STEPS, STEP_SECONDS, MAX_ROWS, ROBOTS, REQUESTS_EACH = 4, 0.05, 2, 4, 25
REQUEST_SECONDS = STEPS * STEP_SECONDS
PERIOD, DEADLINE = 2 * ROBOTS * REQUEST_SECONDS, 6 * REQUEST_SECONDS  # together they use half of the device
OBSERVATION = {"prompt": "pick", IMAGE: np.zeros((96, 128, 3), np.uint8), JOINTS: sleeping.POSE, GRIPPER: 0.0}


@cache
def with_photo():
    Image.radial_gradient("L").convert("RGB").resize((6000, 4000)).save(file := io.BytesIO(), "JPEG", quality=30)
    return OBSERVATION | {IMAGE: file.getvalue()}


def batch(client, observation=OBSERVATION, **options):
    client.infer_batch([observation] * 64, **options)


# mix: for each connection, the calls that it keeps in flight
MIXES = {
    "batch": [[batch]],
    "steps": [[lambda client: client.infer(OBSERVATION, num_steps=100)]],
    "full-queue": [[partial(batch, num_steps=100, timeout=600)]] * 2,
    "photos": [[lambda client: batch(client, with_photo(), num_steps=100, timeout=600)]],
    "calls": [[lambda client: client.infer(OBSERVATION)] * 16],
    "world": [],
}


def repeat(call, client, stop):
    while not stop.is_set():
        try:
            call(client)
        except (PolicyError, ValueError):  # refused, or the client was closed under it
            stop.wait(0.1)


def robot(client, seed):
    """The round trip of each request that was answered in time."""
    draw, started, answers = random.Random(seed), time.monotonic(), []
    for index in range(REQUESTS_EACH):
        time.sleep(max(0, started + (index + draw.uniform(0, 0.5)) * PERIOD - time.monotonic()))
        with suppress(PolicyError):
            asked = time.monotonic()
            client.infer(OBSERVATION, timeout=DEADLINE)
            answers.append(time.monotonic() - asked)
    return [seconds for seconds in answers if seconds <= DEADLINE]


def measure(mix):
    command, stop = [sys.executable, "-m", __spec__.name, STEPS, STEP_SECONDS, MAX_ROWS], threading.Event()
    with Server(command=command, env={"MIX": mix}) as server, ExitStack() as stack:
        robots = [stack.enter_context(PolicyClient(server.grpc_address)) for _ in range(ROBOTS)]
        for each in robots:
            each.infer(OBSERVATION, timeout=10 * DEADLINE)
        for calls in MIXES[mix]:
            client = stack.enter_context(PolicyClient(server.grpc_address))
            for call in calls:
                threading.Thread(target=repeat, args=(call, client, stop), daemon=True).start()
        stack.callback(stop.set)

        def busy():
            return server.metrics().total("evenstep_device_busy_seconds_total")

        before = busy()
        while MIXES[mix] and busy() == before:
            time.sleep(0.2)
        started, before = time.monotonic(), busy()  # in this order, the time of a scrape counts as idle
        with ThreadPoolExecutor(ROBOTS) as pool:
            answers = [seconds for each in pool.map(robot, robots, range(ROBOTS)) for seconds in each]
        used, elapsed = busy() - before, time.monotonic() - started
    robots_seconds = len(answers) * REQUEST_SECONDS
    share = f"{(used - robots_seconds) / (elapsed - robots_seconds):.1%}" if MIXES[mix] else "-"
    worst = max(answers, default=math.nan) / REQUEST_SECONDS
    return f"{mix}: {len(answers)} of {ROBOTS * REQUESTS_EACH} on time, slowest {worst:.1f}x; bulk work had {share}"


class Policy(sleeping.SleepingPolicy):
    def prepare(self, observation, seed, sampling, actions_only=False):
        return sleeping.Job(observation.prompt, seed, sampling.num_steps or STEPS)


def serve():
    """The sleeping policy has no world model, so two threads stand in for jobs, and take a job's way to the device."""
    from evenstep_service.runtime.background import JobTurns, start_thread
    from evenstep_service.runtime.loader import Loader

    def job(service, pass_seconds):
        engine = service.models.get().loaded.graphs.engine
        turns = JobTurns(service.scheduler, engine, service.admission.empty, pass_seconds, lambda *_: None)
        while service.scheduler.robots_can_spare() > DEADLINE:  # until the robots have begun
            time.sleep(0.1)
        while True:
            turns.take(partial(time.sleep, pass_seconds))

    async def load_with_jobs(loader, load=Loader.load_first):
        await load(loader)
        for pass_seconds in (REQUEST_SECONDS, 2 * DEADLINE):
            start_thread(partial(job, loader._service, pass_seconds))

    if os.environ["MIX"] == "world":
        Loader.load_first = load_with_jobs
    sleeping.SleepingPolicy = Policy
    sleeping.main()


def main():
    mixes = sys.argv[1:] or list(MIXES)
    with ThreadPoolExecutor(len(mixes)) as pool:
        print(*pool.map(measure, mixes), sep="\n")


if __name__ == "__main__":
    serve() if "serve" in sys.argv else main()
