"""A robot, its network and its policy for a `ChunkRunner`, with delays counted in ticks."""

from concurrent.futures import Executor, Future

import numpy as np

from evenstep_client import ChunkRunner


class Rig(Executor):
    """A robot, its network and its policy, which plans to advance by 1 a tick from where the robot was seen."""

    def __init__(self, delay, **options):
        self.delay, self.failure, self.shift, self.reply = delay, None, 0, None
        self.position, self.now, self.due, self.asked, self.looks = 100.0, 0, [], [], 0
        self.runner = ChunkRunner(self, executor=self, **options)

    def infer(self, observation):
        self.asked.append(observation)
        if self.failure:
            raise self.failure
        return self.reply or {"actions": np.tile(observation["at"] + self.shift + np.arange(1.0, 33)[:, None], 8)}

    def submit(self, function, *arguments):
        future = Future()
        future.set_running_or_notify_cancel()
        self.due.append((self.now + self.delay, future, function, arguments))
        self.deliver()
        return future

    def deliver(self):
        for tick, future, function, arguments in self.due:
            if tick <= self.now and not future.done():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

    def look(self):
        self.looks += 1
        return {"at": self.position}

    def run(self, count):
        ticks = []
        for _ in range(count):
            self.deliver()
            ticks.append(self.runner.step(self.look))
            if ticks[-1].action is not None:
                self.position = float(ticks[-1].action[0])
            self.now += 1
        return ticks


def executed(ticks):
    return [float(tick.action[0]) for tick in ticks if not tick.holding]


class Mover(Rig):
    """Its policy answers in motions: each depends on the position that it starts from."""

    def __init__(self, delay, space, **options):
        super().__init__(delay, **options)
        self.space, self.position = space, 0.0

    def infer(self, observation):
        self.asked.append(observation)
        return {"actions": motions(observation["at"], 16)[:, None], "action_space": self.space}

    def run(self, count):
        ticks = []
        for _ in range(count):
            before = self.position
            ticks += super().run(1)
            if ticks[-1].action is not None:
                self.position += before
        return ticks


def motions(position, count):
    rows = []
    for _ in range(count):
        rows.append(1 + position % 7 % 3)
        position += rows[-1]
    return np.array(rows)
