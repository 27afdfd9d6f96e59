"""The soak test's operator, who loads, reloads and unloads a guest policy while robots ask for it."""

import itertools
import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
from openpi_client import msgpack_numpy

from benchmarks.soak_neighbours import SILENCE_SECONDS, TOKEN, websocket_to
from evenstep_client import AdminClient, PolicyClient, PolicyError

ADMIN_TOKEN = "the-soak-tests-admin-token"
GUEST = "guest"
GUEST_BYTES = 2**26  # of its embeddings, so that a guest that stays in memory shows
# The call, where the link points, what should come of it, and the weights that then serve; None for no guest.
CYCLE = (
    ("load", "unfinished", "LOAD_FAILED", None),
    ("load", "first_guest", "OK", "first_guest"),
    ("reload", "unfinished", "LOAD_FAILED", "first_guest"),
    ("reload", "too_large", "DOES_NOT_FIT", "first_guest"),
    ("reload", "second_guest", "OK", "second_guest"),
    ("unload", "second_guest", "OK", None),
    ("load", "too_large", "DOES_NOT_FIT", None),
)
_INDICES = itertools.count(2 * 10**7)  # beyond the robots' and the neighbours'


def make_guests(checkpoint, folder):
    """Two checkpoints with other answers than `checkpoint`'s and each other's, and one that cannot fit."""
    from tests.support.weights import nudged_copy, too_large

    stated = json.loads((path := checkpoint / "checkpoint.json").read_text())
    stated["policy"]["prompt_format"] = "plain"  # as the server's flag says, which may not replace a guest's own
    path.write_text(json.dumps(stated))
    first = nudged_copy(checkpoint, folder / "first_guest")
    _pad_vocabulary(first / "transformer")
    nudged_copy(first, folder / "second_guest")
    too_large(shutil.copytree(checkpoint, folder / "too_large"))


def _pad_vocabulary(folder):
    from safetensors.torch import load_file, save_file

    config = json.loads((folder / "config.json").read_text())
    for shard in folder.glob("*.safetensors"):
        if (table := (tensors := load_file(shard)).get("embed_tokens.weight")) is not None:
            table = table.repeat(GUEST_BYTES // table.nbytes, 1)
            save_file(tensors | {"embed_tokens.weight": table}, folder / "padded")
            (folder / "padded").replace(shard)
            (folder / "config.json").write_text(json.dumps(config | {"vocab_size": len(table)}))


class Operator:
    """`on_answer` gets an answer's index, fingerprint and actions, and the weights that may have given it."""

    def __init__(self, server, folder, observation, on_answer):
        self._server, self._link = server, folder / GUEST
        self._observation, self._on_answer = observation, on_answer
        self._states, self._settled = [None], 0  # what has served or is about to; the first that still may
        self._progress, self._finished = threading.Condition(), threading.Event()
        self._asked = {}  # by frontend, `_settled` when its last request was sent
        self.outcomes, self.resident_with_guest = Counter(), 0

    def run(self, is_done):
        """Goes through whole cycles until `is_done()`, with a robot on each frontend."""
        with ThreadPoolExecutor(2) as pool, AdminClient(self._server.grpc_address, token=ADMIN_TOKEN) as admin:
            robots = [pool.submit(each) for each in (self._grpc_robot, self._openpi_robot)]
            try:
                while not self._settled or not is_done():
                    for step in CYCLE:
                        self._change(admin, *step)
            finally:
                self._finished.set()
                for robot in robots:
                    robot.result()

    def _change(self, admin, call, target, wanted, state):
        self._link.unlink(missing_ok=True)
        self._link.symlink_to(target)
        self._states.append(state)
        try:
            getattr(admin, call)(GUEST, *[GUEST] * (call == "load"))
            got = "OK"
        except PolicyError as error:
            got = "as expected" if error.reason == wanted else str(error)
        with self._progress:
            self._settled = len(self._states) - 1
            self.outcomes[f"{call} {target}: {'as expected' if got == wanted else got}"] += 1
            if not self._progress.wait_for(lambda: [*self._asked.values()] == [self._settled] * 2, SILENCE_SECONDS):
                raise TimeoutError("a guest's robot got no answer")
        if state:
            self.resident_with_guest = round(psutil.Process(self._server.process.pid).memory_info().rss / 2**20, 1)

    def _grpc_robot(self):
        def ask(observation):
            try:
                return client.infer(observation)
            except PolicyError as error:
                return str(error)

        with PolicyClient(self._server.grpc_address, token=TOKEN, timeout=SILENCE_SECONDS) as client:
            self._keep_asking("grpc", ask)

    def _openpi_robot(self):
        def ask(observation):
            websocket.send(msgpack_numpy.packb(observation))
            return frame if isinstance(frame := websocket.recv(SILENCE_SECONDS), str) else msgpack_numpy.unpackb(frame)

        with websocket_to(self._server.openpi_address) as websocket:
            websocket.recv(SILENCE_SECONDS)
            self._keep_asking("openpi", ask)

    def _keep_asking(self, frontend, ask):
        while not self._finished.wait(0.02):
            index, first = next(_INDICES), self._settled
            reply = ask(self._observation(index) | {"policy": GUEST})
            possible = tuple(self._states[first:])
            if isinstance(reply, str):
                outcome = "refused: as expected" if None in possible and "is not served here" in reply else reply
            else:
                outcome = "answered: as expected"
                self._on_answer(index, reply["policy_fingerprint"], reply["actions"], possible)
            with self._progress:
                self.outcomes[f"{frontend} {outcome}"] += 1
                self._asked[frontend] = first
                self._progress.notify()
