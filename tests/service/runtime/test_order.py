"""The rule that robots come first, held against the real ordering code on a simulated clock."""

import math
import random
from collections import Counter, defaultdict
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count

import pytest

from evenstep_policy.graphs import Shape
from evenstep_service.runtime.batching import Estimates, ScheduledRequest
from evenstep_service.runtime.priority.order import Order
from evenstep_service.runtime.priority.robots import MAX_ROBOT_CALLS, Connection
from tests.support.sleeping import Job, SleepingPolicy

STEPS, STEP_SECONDS = 4, 0.05
REQUEST_SECONDS = STEPS * STEP_SECONDS


@dataclass(eq=False)
class Client:
    """`kind` is what the test knows of it; the ordering code has to work that out for itself."""

    kind: str
    pause: float = 0.0  # the longest, between requests
    timeout: float = math.inf
    cancels: float = 0.0  # the chance of giving a request up, at each turn
    connection: Connection = field(default_factory=Connection)
    sent: list = field(default_factory=list)  # those in flight
    next_at: float = 0.0

    @property
    def is_robot(self):
        return self.kind in ("robot", "stream")


@dataclass(eq=False)
class Sent:
    client: Client
    number: int
    work: ScheduledRequest
    claim: ExitStack
    bulk_steps: int = 0  # that it has waited for
    robots_requests: dict = field(default_factory=lambda: defaultdict(set))  # likewise, by client


class Simulation:
    def __init__(self, clients, seed=0, max_rows=1, rollouts=False):
        self.clients, self.random, self.rollouts = clients, random.Random(seed), rollouts
        self.policy = SleepingPolicy(STEPS, 0, max_rows)
        self.estimates = Estimates({Shape("denoise", rows): rows * STEP_SECONDS for rows in range(1, max_rows + 1)})
        self.order, self.now, self.numbers = Order(), 0.0, count()
        self.answered, self.ended, self.seconds = defaultdict(list), Counter(), Counter()

    def send(self, client, steps=STEPS):
        number, claim, deadline = next(self.numbers), ExitStack(), self.now + client.timeout
        stream, default_sized = client if client.kind == "stream" else None, client.kind not in ("batch", "long")
        robot_id = claim.enter_context(client.connection.sending(stream or number)) if default_sized else None
        fixed = (None, self.policy, None, self.estimates, Job("", 0, steps), Future(), client.connection)
        work = ScheduledRequest(*fixed, self.now, deadline, stream, robot_id)
        client.sent.append(Sent(client, number, work, claim))
        self.order.add(work)

    def let_clients_act(self):
        for client in self.clients:
            for sent in client.sent[:]:
                if self.random.random() < client.cancels:
                    sent.work.result.cancel()
                if (result := sent.work.result).done():
                    failure = not result.cancelled() and result.exception()
                    self.ended[client.kind, "CANCELLED" if failure is False else getattr(failure, "reason", "OK")] += 1
                    client.sent.remove(sent)
                    sent.claim.close()
                    if client.kind != "stream":
                        client.next_at = self.now + self.random.uniform(0, client.pause)
            if client.kind == "calls":  # always too many for robots
                while len(client.sent) < MAX_ROBOT_CALLS + 4:
                    self.send(client)
            elif self.now >= client.next_at and (client.kind == "stream" or not client.sent):
                for _ in range(6 if client.kind == "batch" else 1):
                    self.send(client, 10 if client.kind == "long" else STEPS)
                client.next_at = self.now + self.random.uniform(0, client.pause)

    def run(self, seconds):
        while self.now < seconds:
            self.order.drop_unwanted(self.now)
            self.let_clients_act()
            self.order.drop_unwanted(self.now)
            if self.order.queue or self.rollouts:
                self.take_turn()
            else:
                self.now += STEP_SECONDS / 5
        return self

    def take_turn(self):
        turn, started = self.order.choose(self.now, self.rollouts), self.now
        served = [sent for client in self.clients for sent in client.sent if sent.work in turn.group]
        self.now += STEP_SECONDS * max(1, len(served)) / 2
        self.let_clients_act()  # half way through the step
        self.now += STEP_SECONDS * max(1, len(served)) / 2
        if served:
            self.policy.step([sent.work.job for sent in served])
        self.seconds[served[0].client.kind if served else "rollout"] += self.now - started
        self.check(served)
        for sent in served:
            sent.work.remaining = None
            if sent.work.job.done and not sent.work.result.done():
                sent.work.result.set_result(sent.work)
                self.answered[sent.client].append(sent.number)
        self.order.note(turn, started, self.now)

    def check(self, served):
        assert len({sent.client.is_robot for sent in served}) <= 1, "bulk work made a robot's call longer"
        for client in self.clients:
            if not client.is_robot or not client.sent:
                continue
            waiting = client.sent[0]  # a stream's next one is waiting for its own robot
            own = [sent for sent in served if sent.client is client]
            assert all(sent.number <= waiting.number for sent in own), "a stream's request overtook an older one"
            if own and own[0] is not waiting:
                continue  # the step of a request that it has given up
            if not served or not served[0].client.is_robot:
                waiting.bulk_steps += 1
                assert waiting.bulk_steps <= 1
            for sent in served:
                if sent.client.is_robot and sent.client is not client:
                    waiting.robots_requests[sent.client].add(sent.number)
                    assert len(waiting.robots_requests[sent.client]) <= 1


def random_client(draw, kind):
    timeout = draw.choice([math.inf, 600, *(REQUEST_SECONDS * times for times in (0.5, 1.5, 3, 6))])
    if kind == "calls":  # all of them expiring at once would leave the next one alone, and rightly a robot
        return Client(kind, timeout=draw.choice([math.inf, 600]))
    return Client(kind, draw.choice([0, 0.1, 1, 3]), timeout, draw.choice([0, 0, 0.02, 0.2]))


def test_a_robot_waits_for_one_bulk_step_and_one_request_of_each_other_robot():
    ended = Counter()
    for seed in range(40):
        draw = random.Random(seed)
        kinds = draw.choices(["robot", "stream"], k=draw.randint(1, 6))
        kinds += draw.choices(["batch", "long", "calls"], k=draw.randint(0, 6))
        clients = [random_client(draw, kind) for kind in kinds]
        simulation = Simulation(clients, seed, draw.choice([1, 1, 4]), draw.random() < 0.3).run(6)
        for client, numbers in simulation.answered.items():
            assert client.kind != "stream" or numbers == sorted(numbers), seed
        ended += simulation.ended
    reasons = ("OK", "CANCELLED", "BUDGET_EXPIRED")
    assert all(ended[kind, reason] for kind in ("robot", "stream", "batch") for reason in reasons)
    assert ended["stream", "SUPERSEDED"]


def test_all_bulk_work_advances_beside_robots_that_never_pause():
    bulk = [Client(kind) for kind in ("batch", "batch", "batch", "long", "calls", "calls")]
    simulation = Simulation([Client("robot"), Client("stream"), *bulk], rollouts=True).run(90)
    assert all(simulation.answered[client] for client in bulk) and simulation.seconds["rollout"]
    assert simulation.seconds["robot"] + simulation.seconds["stream"] >= 0.89 * 90


def test_robots_that_share_a_connection_are_served_as_often_as_the_others():
    shared = Connection()
    clients = [Client("robot", connection=shared) for _ in range(MAX_ROBOT_CALLS)] + [Client("robot"), Client("robot")]
    counts = [len(answers) for answers in Simulation(clients).run(30).answered.values()]
    assert len(counts) == len(clients) and max(counts) - min(counts) <= 1


def test_a_generous_timeout_is_served_as_often_as_none():
    for kind in ("robot", "batch"):
        generous, none = Client(kind, timeout=600), Client(kind)
        answered = Simulation([generous, none, Client(kind)]).run(30).answered
        assert len(answered[generous]) >= len(answered[none]) > 40


def test_a_request_that_expires_between_two_others_does_not_let_the_third_overtake():
    simulation = Simulation([stream := Client("stream", next_at=math.inf)], max_rows=4)
    simulation.send(stream)
    simulation.run(STEP_SECONDS)
    stream.timeout = STEP_SECONDS
    simulation.send(stream)
    simulation.run(2 * STEP_SECONDS)
    stream.timeout = 1
    simulation.send(stream, steps=1)
    simulation.run(2)
    assert simulation.answered[stream] == [0, 2] and simulation.ended["stream", "BUDGET_EXPIRED"] == 1


def test_what_robots_can_spare_follows_the_tightest_of_them_until_it_has_been_gone_for_a_while():
    tight, hopeless = Client("robot", timeout=1), Client("robot", timeout=0.01)
    simulation, spare = Simulation([]), []
    for client in (Client("batch", timeout=0.9), hopeless, Client("robot", timeout=600), tight):
        simulation.send(client)
        simulation.order.drop_unwanted(0)
        client.sent[0].work.result.cancel()
        simulation.order.drop_unwanted(0)
        spare.append(simulation.order.robots_can_spare(0))
    chunk = simulation.policy.settings.chunk_seconds
    assert spare == pytest.approx([math.inf, math.inf, chunk - REQUEST_SECONDS, 1 - REQUEST_SECONDS])
    assert simulation.order.robots_can_spare(11) == math.inf
