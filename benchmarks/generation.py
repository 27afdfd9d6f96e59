"""How long a robot waits behind a world-model job. Run `python -m benchmarks.generation`."""

import random
import threading
import time
from itertools import pairwise

import numpy as np

from evenstep_client import PolicyClient
from tests.support.cases import TINY_EDGE, case
from tests.support.server import Server
from tests.support.world import SMALL_POLICY

FLAGS = ["--checkpoint", TINY_EDGE, "--backend", "torch", *SMALL_POLICY]
JOB = {"width": 640, "height": 384, "frames": 97, "num_steps": 100}
OBSERVATION = case("edge-small").observation


def alternated(*clients, rounds=300):
    seconds = [[] for _ in clients]
    for _ in range(rounds):
        for client, samples in zip(clients, seconds, strict=True):
            started = time.perf_counter()
            client.infer(OBSERVATION)
            samples.append(time.perf_counter() - started)
    return np.median(seconds, axis=1)


def behind_a_job(client, requests=50):
    """For each request: its wait in the queue, and how many passes of the job ended during it."""
    ends, stop, pause = [], threading.Event(), random.Random(0)

    def progress(stage, done, total):
        ends.append(time.perf_counter())
        if stop.is_set():
            raise InterruptedError

    def job():
        with np.testing.assert_raises(InterruptedError):
            client.generate("a long video", progress=progress, **JOB)

    thread = threading.Thread(target=job)
    thread.start()
    while len(ends) < 12:
        time.sleep(0.05)
    one_pass, spans = np.median([end - start for start, end in pairwise(ends[1:])]), []
    for _ in range(requests):
        time.sleep(pause.uniform(0.1, 1.1) * one_pass)
        started = time.perf_counter()
        spans.append((started, client.infer(OBSERVATION)["server_timing"]["queue_ms"] / 1000, time.perf_counter()))
    stop.set()
    thread.join()
    return one_pass, [wait for _, wait, _ in spans], [sum(start < at < end for at in ends) for start, _, end in spans]


def main():
    with (
        Server(*FLAGS) as plain,
        Server(*FLAGS, "--world-model", "--guardrail", "none", "--jobs-may-delay-robots") as world,
        PolicyClient(plain.grpc_address) as without,
        PolicyClient(world.grpc_address) as client,
    ):
        off, on = alternated(without, client)
        print(f"a request with no job running: {off * 1000:.1f} ms, and {on / off:.2f}x that with the service on")
        one_pass, waits, passes = behind_a_job(client)
    median, worst = np.percentile(waits, (50, 100)) / one_pass
    print(
        f"a pass takes {one_pass * 1000:.0f} ms; a robot waited {median:.2f} passes at the median, {worst:.2f} at worst"
    )
    print(f"passes that ended during one request: at most {max(passes)}")


if __name__ == "__main__":
    main()
