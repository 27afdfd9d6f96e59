"""One server under a long, unruly load, with every answer checked. Run `make soak`; see docs/performance.md."""

import argparse
import io
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import grpc
import numpy as np
import psutil
from openpi_client import msgpack_numpy
from PIL import Image

from benchmarks.soak_management import ADMIN_TOKEN, Operator, make_guests
from benchmarks.soak_neighbours import AUTHORIZATION, EXPECTED, SILENCE_SECONDS, TOKEN, channel_to, websocket_to
from evenstep_client.protocol.droid import GRIPPER, JOINTS
from evenstep_client.protocol.messages import IMAGE, MAX_BATCH_SIZE, Request
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import reply_from_proto, request_to_proto
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_client.v1.policy_pb2_grpc import PolicyServiceStub
from evenstep_engines.options import EngineOptions
from evenstep_policy.observation import Observation
from evenstep_policy.settings import MAX_STEPS, Sampling
from tests.support.cases import ROOT, TINY_EDGE, TOLERANCE, relative_error
from tests.support.server import Server
from tests.support.sleeping import POSE

SETTINGS = {"resolution": "32x32", "image_height": 32, "image_width": 32, "num_steps": 2, "action_chunk_size": 4}
SETTINGS |= {"prompt_format": "plain"}
# The prompt cache and the recordings are small, so that both are full and evicting by the end of the warm-up.
ENGINE = {"backend": "torch", "max_rows": 4, "prompt_cache_bytes": 2**20}
RECORD_MAX_BYTES = 8 * 2**20
CLIENTS = 4
PHASES = 5  # of equal length: warm, before and after the swap, managed, and the end
MAX_GROWTH = 0.05
REQUESTS_PER_VISIT = 1000  # of the bad neighbours, who also come at least once in each phase
GREEDY_INDICES = itertools.count(10**7)  # beyond the robots'


def whole_jpeg():
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


JPEG = whole_jpeg()
BAD_INPUTS = (
    {JOINTS: np.zeros(6)},
    {JOINTS: np.full(7, np.nan)},
    {IMAGE: b"\xff\xd8\xff not a JPEG"},
    {IMAGE: JPEG[: len(JPEG) // 2] + b"\xff\xd9"},
    {IMAGE: JPEG[: len(JPEG) // 2] + bytes(10 * len(JPEG))},
    {"prompt": "again and " * 5000},
    None,  # bytes that are not a message
)


@dataclass(frozen=True)
class Outcome:
    index: int
    status: str  # answered, refused, abandoned, or what went wrong
    fingerprint: str = ""
    actions: np.ndarray | None = None
    after_swap: bool = False  # sent once the server had reported the swap
    num_steps: int | None = None
    possible: tuple = ("old", "new")  # the weights that served under its name while it was on its way


def frontend_of(index):
    return ("grpc", "openpi")[index % 2]


def expected_status(index):
    return {7: "refused", 19: "abandoned"}.get(index % 25, "answered")  # 25 is odd, so both frontends get both


def observation(index):
    """One prompt in 101 is long enough for the unbatched route."""
    random = np.random.default_rng(index)
    words = random.choice(["red", "cup", "left", "of", "the", "bowl"], 150 if index % 101 == 50 else index % 13)
    return {
        "prompt": " ".join([f"Move block {index}", *words]),
        IMAGE: random.integers(0, 256, (64, 64, 3), np.uint8),
        JOINTS: POSE + random.normal(0, 0.1, 7),
        GRIPPER: random.random(),
        "seed": index,
    }


def message(index):
    """As bytes, past the client library, whose checks and retries would hide what the server does."""
    changes = BAD_INPUTS[index // 50 % len(BAD_INPUTS)] if expected_status(index) == "refused" else {}
    if changes is None:
        return b"\xc1\xff\xff"
    if frontend_of(index) == "openpi":
        return msgpack_numpy.packb(observation(index) | changes)
    request = request_from_dict(observation(index))
    state = request.state | ({JOINTS: changes[JOINTS][None]} if JOINTS in changes else {})
    values = {"prompt": changes.get("prompt", request.prompt), "image": changes.get(IMAGE, request.image)}
    request = Request(**vars(request) | values | {"state": state})
    return request_to_proto(request).SerializeToString()


class Robot:
    """One connection to each frontend. It hangs up for real, and then connects again."""

    def __init__(self, server):
        self._server, self._channel, self._websocket = server, None, None

    def ask(self, index, after_swap):
        try:
            status, *answer = (self._grpc if frontend_of(index) == "grpc" else self._openpi)(index)
        except Exception as error:
            self.close()
            return Outcome(index, f"lost: {error!r:.200}")
        return Outcome(index, status, *answer, after_swap=after_swap)

    def close(self):
        for connection in filter(None, (self._channel, self._websocket)):
            connection.close()
        self._channel = self._websocket = None

    def _grpc(self, index):
        self._channel = self._channel or channel_to(self._server.grpc_address)
        infer = self._channel.unary_unary("/evenstep.v1.PolicyService/Infer")
        call = infer.future(message(index), SILENCE_SECONDS, AUTHORIZATION)
        if expected_status(index) == "abandoned":
            time.sleep(index % 7 * 0.003)  # to hang up at different stages
            self._channel.close()
            self._channel = None
            return ("abandoned",)
        if call.code() != grpc.StatusCode.OK:
            return ("refused" if call.code() == grpc.StatusCode.INVALID_ARGUMENT else call.code().name,)
        reply = reply_from_proto(pb.InferResponse.FromString(call.result()))
        return "answered", reply.policy_fingerprint, reply.actions

    def _openpi(self, index):
        if self._websocket is None:
            self._websocket = websocket_to(self._server.openpi_address).__enter__()
            self._websocket.recv(SILENCE_SECONDS)
        self._websocket.send(message(index))
        if expected_status(index) == "abandoned":
            time.sleep(index % 7 * 0.003)
            self._websocket.socket.shutdown(socket.SHUT_RDWR)  # without a close frame
            self._websocket.close()
            self._websocket = None
            return ("abandoned",)
        if isinstance(frame := self._websocket.recv(SILENCE_SECONDS), str):
            return ("refused",)
        reply = msgpack_numpy.unpackb(frame)
        return "answered", reply["policy_fingerprint"], np.array(reply["actions"])


def freeze(grpc_address, openpi_address):
    """In a process of its own: asks through both frontends, and stops without reading the answers."""

    def stream():
        for step in range(100):
            yield pb.StreamRequest(step=step, request=request_to_proto(request_from_dict(observation(step))))
        sent.set()
        threading.Event().wait()

    sent = threading.Event()
    with channel_to(grpc_address) as channel, websocket_to(openpi_address) as websocket:
        call = PolicyServiceStub(channel).Stream(stream(), metadata=AUTHORIZATION)
        sent.wait(10)
        for index in range(10):
            websocket.send(msgpack_numpy.packb(observation(index)))
        signal.raise_signal(signal.SIGSTOP)
        call.cancel()


@contextmanager
def frozen_client(server):
    command = [sys.executable, "-m", "benchmarks.soak", "--freeze", server.grpc_address, server.openpi_address]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            while psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
                if process.poll() is not None:
                    sys.exit("the client that should freeze has exited")
                time.sleep(0.05)
            yield
        finally:
            process.kill()


def greedy(server, count, num_steps, after_swap, on_answer):
    """One batch, or one lone request. Its answers are checked like the robots'."""
    indices = [next(GREEDY_INDICES) for _ in range(count)]
    sampling = {"sampling_params": {"num_inference_steps": num_steps}}
    requests = [request_to_proto(request_from_dict(observation(index) | sampling)) for index in indices]
    with channel_to(server.grpc_address) as channel:
        stub, options = PolicyServiceStub(channel), {"timeout": SILENCE_SECONDS, "metadata": AUTHORIZATION}
        if count == 1:
            responses = [stub.Infer(requests[0], **options)]
        else:
            results = stub.InferBatch(pb.InferBatchRequest(requests=requests), **options).results
            if failed := [result.error.reason for result in results if result.HasField("error")]:
                return failed[0]
            responses = [result.response for result in results]
    for index, reply in zip(indices, map(reply_from_proto, responses), strict=True):
        on_answer(Outcome(index, "answered", reply.policy_fingerprint, reply.actions, after_swap, num_steps))
    return "answered"


def visit(server, after_swap, on_answer):
    """All the bad neighbours at once. For each, its name and "as expected" or what happened instead."""
    neighbours = {each.__name__: (partial(each, server, observation(0)), wanted) for each, wanted in EXPECTED.items()}
    for name, count, steps in (("greedy_batch", MAX_BATCH_SIZE, None), ("many_steps", 1, MAX_STEPS)):
        neighbours[name] = partial(greedy, server, count, steps, after_swap, on_answer), "answered"

    def verdict(name):
        run, wanted = neighbours[name]
        try:
            happened = run()
        except Exception as error:
            happened = error
        return f"{name}: {'as expected' if happened == wanted else repr(happened)[:300]}"

    with ThreadPoolExecutor(len(neighbours)) as pool:
        return list(pool.map(verdict, neighbours))


def send(server, indices, after_swap, on_answer):
    remaining, lost = iter(indices), threading.Event()

    def work(_):
        robot, outcomes = Robot(server), []
        while not lost.is_set() and (index := next(remaining, None)) is not None:
            outcomes.append(robot.ask(index, after_swap()))
            if outcomes[-1].status == "answered":
                on_answer(outcomes[-1])
            if outcomes[-1].status.startswith(("lost", "DEADLINE")):  # a hung server must not hang the soak
                lost.set()
        robot.close()
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as pool:
        return [outcome for outcomes in pool.map(work, range(CLIENTS)) for outcome in outcomes]


def load(server, count, point_at, operator, on_answer):
    """The robots' outcomes, the neighbours', and the server's resident MiB at the end of each phase."""
    process, swapped, outcomes, resident = psutil.Process(server.process.pid), threading.Event(), [], {}
    warm, swap, managed, last = (count * each // PHASES for each in range(1, PHASES))
    visits = Counter()

    def phase(name, start, stop):
        for first in range(start, stop, REQUESTS_PER_VISIT):
            with ThreadPoolExecutor(1) as beside:
                neighbours = beside.submit(visit, server, swapped.is_set(), on_answer)
                indices = range(first, min(stop, first + REQUESTS_PER_VISIT))
                outcomes.extend(send(server, indices, swapped.is_set, on_answer))
                visits.update(neighbours.result())
        resident[name] = round(process.memory_info().rss / 2**20, 1)
        print(f"{name}: {stop} of {count} requests, {resident[name]} MiB", file=sys.stderr)

    phase("warm", 0, warm)
    with frozen_client(server), ThreadPoolExecutor(1) as pool:
        during = pool.submit(phase, "before_swap", warm, swap)
        point_at("unfinished")
        server.process.send_signal(signal.SIGHUP)
        server.wait_for_log("swapped from|swap failed")
        during.result()
        point_at("other")
        server.process.send_signal(signal.SIGHUP)
        during = pool.submit(phase, "after_swap", swap, managed)
        server.wait_for_log("(?s)((swapped from|swap failed).*){2}")
        swapped.set()
        during.result()
        during = pool.submit(phase, "managed", managed, last)
        operator.run(during.done)
        during.result()
        del resident["managed"]  # taken at any point of a cycle
        resident["with_guest"] = operator.resident_with_guest
        phase("end", last, count)
    return outcomes, visits, resident


@cache
def references(folder):
    """The weights before and after the swap and the guests', without a server, a scheduler or shared calls."""
    from evenstep_engines.startup.policy import load_policy

    options = EngineOptions(**ENGINE, cache_dir=folder)
    paths = {"old": TINY_EDGE, "new": folder / "other"} | {path.name: path for path in folder.glob("*_guest")}
    return {name: load_policy(path, SETTINGS, options, warm=False) for name, path in paths.items()}


def check(outcome, folder):
    """Which weights the answer's fingerprint names, its error against them, and now and then against the others."""
    sent = observation(outcome.index)
    state = {"joint_position": sent[JOINTS][None], "gripper_position": np.reshape(sent[GRIPPER], (1, 1))}
    result = {"weights": None, "after_swap": outcome.after_swap, "possible": outcome.possible}
    for name, loaded in references(folder).items():
        if (is_named := loaded.fingerprint == outcome.fingerprint) or outcome.index % 100 == 0:
            seen = Observation(sent["prompt"], sent[IMAGE], state=state)
            chunk = loaded.policy.infer(seen, sent["seed"], Sampling(outcome.num_steps))
            error = float(relative_error(outcome.actions, chunk.actions))
            result |= (
                {"weights": name, "error": error}
                if is_named
                else {"other_error": min(error, result.get("other_error", error))}
            )
    return result


def unfinished_copy(checkpoint, folder):
    """As a download leaves it halfway: the right size, and zeros for what has not arrived."""
    shard = next(shutil.copytree(checkpoint, folder, copy_function=shutil.copyfile).glob("transformer/*2-of*"))
    content = shard.read_bytes()
    shard.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def soak(count, folder):
    from tests.support.weights import nudged_copy

    unfinished_copy(nudged_copy(TINY_EDGE, folder / "other"), folder / "unfinished")
    make_guests(folder / "other", folder)
    link = folder / "current"
    link.symlink_to(TINY_EDGE)
    options = SETTINGS | ENGINE | {"record": folder / "recordings", "record_max_bytes": RECORD_MAX_BYTES}
    options |= {"admin_token": ADMIN_TOKEN, "admin_folder": folder}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    pending = []

    def point_at(name):
        link.unlink()
        link.symlink_to(folder / name)

    def on_answer(outcome):
        pending.append(checker.submit(check, outcome, folder))

    def on_guests_answer(index, fingerprint, actions, possible):
        on_answer(Outcome(index, "answered", fingerprint, np.array(actions), possible=possible))

    # Answers are checked while the load runs, on whatever processor time the server leaves.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.nice, (5,)) as checker:
        with Server("--checkpoint", link, "--token", TOKEN, *flags, cache_dir=folder) as server:
            started, operator = time.monotonic(), Operator(server, folder, observation, on_guests_answer)
            outcomes, visits, resident = load(server, count, point_at, operator, on_answer)
            seconds, metrics = time.monotonic() - started, server.metrics()
        checks = [each.result() for each in pending]
    return summary(count, seconds, outcomes, visits, operator.outcomes, checks, metrics, resident)


def count_unexpected(outcomes):
    return sum(times for each, times in outcomes.items() if not each.endswith("as expected"))


def summary(count, seconds, outcomes, visits, managed, checks, metrics, resident):
    cycles = managed["unload second_guest: as expected"]  # each has two swaps that fail, and one that succeeds
    weights = Counter(each["weights"] for each in checks)
    errors, others = ([each[key] for each in checks if key in each] for key in ("error", "other_error"))
    unexpected = [each for each in outcomes if each.status != expected_status(each.index)]
    return {
        "requests": len(outcomes),
        "load_seconds": round(seconds, 1),
        "outcomes": dict(sorted(Counter(f"{frontend_of(each.index)} {each.status}" for each in outcomes).items())),
        "unexpected_outcomes": len(unexpected) + count - len(outcomes),
        "neighbours": dict(sorted(visits.items())),
        "unexpected_for_neighbours": count_unexpected(visits),
        "management": dict(sorted(managed.items())),
        "unexpected_in_management": count_unexpected(managed),
        "swaps_failed_and_ok": [
            metrics.total("evenstep_swaps_total", result=result) - guests * cycles
            for result, guests in (("failed", 2), ("ok", 1))
        ],
        "checked_for_each_guest": [weights["first_guest"], weights["second_guest"]],
        "answers_of_another_policy": sum(each["weights"] not in each["possible"] for each in checks),
        "policies_in_the_metrics": sorted({dict(labels).get("policy", "") for _, labels in metrics} - {""}),
        "checked_before_and_after_swap": [weights["old"], weights["new"]],
        "unknown_fingerprints": weights[None],
        "old_weights_after_swap": sum(each["after_swap"] and each["weights"] == "old" for each in checks),
        "wrong_answers": sum(not error <= TOLERANCE for error in errors),
        "largest_error": max(errors, default=0.0),
        "error_against_the_other_weights": min(others, default=0.0),
        "internal_errors": metrics.total("evenstep_requests_total", code="INTERNAL"),
        "recompiles": metrics.total("evenstep_recompiles_total"),
        "cancelled_on_the_server": metrics.total("evenstep_requests_total", code="CANCELLED"),
        "recorded": metrics.total("evenstep_recorded_requests_total"),
        "dropped_records": metrics.total("evenstep_dropped_records_total"),
        "resident_mib": resident,
        "memory_growth": resident["end"] / resident["warm"] - 1,
    }


def breaches(report):
    zeros = "unexpected_outcomes unknown_fingerprints old_weights_after_swap wrong_answers internal_errors recompiles"
    zeros += " unexpected_for_neighbours unexpected_in_management answers_of_another_policy"
    found = [name for name in zeros.split() if report[name]]
    found += ["checked_for_each_guest"] * (0 in report["checked_for_each_guest"])
    found += ["policies_in_the_metrics"] * (report["policies_in_the_metrics"] != ["default"])
    if report["resident_mib"]["with_guest"] < (1 + 2 * MAX_GROWTH) * report["resident_mib"]["warm"]:
        found.append("resident_mib")  # a guest that stayed in memory would not have shown
    found += ["swaps_failed_and_ok"] * (report["swaps_failed_and_ok"] != [1, 1])
    if not report["error_against_the_other_weights"] > 100 * TOLERANCE:
        found.append("error_against_the_other_weights")  # the check could not have told them apart
    return found + ["memory_growth"] * (report["memory_growth"] >= MAX_GROWTH)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--freeze", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.freeze:
        return freeze(*arguments.freeze)
    if arguments.requests < 100:
        parser.error("--requests: need at least 100")
    with tempfile.TemporaryDirectory(prefix="evenstep-soak-") as folder:
        report = soak(arguments.requests, Path(folder))
    print(json.dumps(report, indent=2))
    if found := breaches(report):
        sys.exit(f"FAILED: {', '.join(found)}")
    print("passed")


if __name__ == "__main__":
    main()
