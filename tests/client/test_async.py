"""What AsyncPolicyClient does differently: waiting."""

import asyncio

import numpy as np
import pytest

from evenstep_client import AsyncPolicyClient, PolicyError
from tests.support.recorder import ACTIONS, OBSERVATION, recording


def run(scenario):
    async def connected(servicer):
        async with AsyncPolicyClient(servicer.address, timeout=60, token="secret") as client:
            await client.wait_until_ready(60)
            await scenario(client, servicer)

    with recording() as servicer:
        asyncio.run(connected(servicer))


def test_calls_run_side_by_side():
    async def scenario(client, servicer):
        results = await asyncio.gather(*(client.infer(OBSERVATION, seed=seed) for seed in range(5)))
        assert [result["seed"] for result in results] == list(range(5))
        np.testing.assert_array_equal(results[0]["actions"], ACTIONS)
        good, bad = await client.infer_batch([OBSERVATION, {}], seed=2)
        assert (good["seed"], bad.reason, servicer.metadata["authorization"]) == (2, "INVALID_INPUT", "Bearer secret")
        assert (await client.get_server_metadata())["family"] == "edge"

    run(scenario)


def test_a_dead_replica_is_retried_and_a_refusal_is_not():
    async def scenario(client, servicer):
        servicer.fail("INTERNAL", times=1)
        await client.infer(OBSERVATION)
        servicer.fail("INTERNAL", "NON_FINITE_OUTPUT")
        with pytest.raises(PolicyError) as caught:
            await client.infer(OBSERVATION)
        assert (caught.value.reason, len(servicer.requests)) == ("NON_FINITE_OUTPUT", 3)

    run(scenario)


def test_a_stream_answers_every_step_and_then_says_why_it_ended():
    async def scenario(client, servicer):
        async with client.stream() as stream:
            assert await stream.read(0) is None
            stream.push(1, OBSERVATION)
            stream.push(2, OBSERVATION, seed=9)
            outcomes = dict([await stream.read(0), await stream.read(60)])
            assert (outcomes[1].reason, outcomes[2]["seed"]) == ("SUPERSEDED", 9)
        with pytest.raises(PolicyError, match="the stream was closed"):
            await stream.read()
        servicer.fail("UNAUTHENTICATED", "UNAUTHENTICATED")
        async with client.stream() as stream:
            stream.push(3, OBSERVATION)
            with pytest.raises(PolicyError, match="^UNAUTHENTICATED"):
                await stream.read(60)

    run(scenario)


def test_it_says_when_there_is_no_event_loop():
    with pytest.raises(RuntimeError, match="inside the event loop"):
        AsyncPolicyClient()
