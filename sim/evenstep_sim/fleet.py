"""Several robots, each with its own connection, working through one list of scenes."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from threading import Event, Lock

from evenstep_sim.connection import is_outage
from evenstep_sim.controllers import Policy
from evenstep_sim.episodes import Conditions, Episode, Stopped, run_episode

_RECONNECT_SECONDS = 1


def run_fleet(
    connect: Callable[[], AbstractContextManager[Policy]],
    seeds: Iterable[int],
    conditions: Conditions,
    robots: int,
    stop: Event,
    on_episode: Callable[[Episode], None],
    on_outage: Callable[[Exception], None] | None = None,
) -> None:
    """Returns when the seeds run out or `stop` is set. The callbacks run one at a time.

    With `on_outage`, a robot that loses the server drops its episode and connects again; without, the error is raised.
    """
    remaining, lock = iter(seeds), Lock()

    def next_seed() -> int | None:
        with lock:
            return next(remaining, None)

    def work_until_lost() -> None:
        with connect() as policy, suppress(Stopped):
            for seed in iter(next_seed, None):
                episode = run_episode(policy, seed, conditions, stop)
                with lock:
                    on_episode(episode)

    def robot() -> None:
        while not stop.is_set():
            try:
                return work_until_lost()
            except Exception as error:
                if on_outage is None or not is_outage(error):
                    stop.set()
                    raise
                with lock:
                    on_outage(error)
                stop.wait(_RECONNECT_SECONDS)

    with ThreadPoolExecutor(robots, thread_name_prefix="robot") as pool:
        try:
            for running in [pool.submit(robot) for _ in range(robots)]:
                running.result()
        except BaseException:
            stop.set()
            raise
