"""Jobs that share calls get the answers that they would get alone."""

import pytest

from evenstep_policy.errors import InvalidInput, NonFiniteOutput
from evenstep_policy.settings import Sampling
from tests.support.cases import TINY_EDGE, TINY_NANO, TOLERANCE, relative_error

# prompt tokens, seed, sampling
REQUESTS = [
    (5, 1, Sampling()),
    (200, 2, Sampling(num_steps=2, guidance=1.5)),
    (40, 2**32 - 1, Sampling(num_steps=3, shift=2.0)),
    (300, 0, Sampling(num_steps=2)),
    (33, 1, Sampling(num_steps=5, guidance=1.0)),
    (5, 7, Sampling(num_steps=1)),
]


class TildeTokenizer:
    """One token for each tilde, so that a test can reach any bucket."""

    def encode(self, caption):
        count = caption.count("~") or 3
        return tuple((count + index) % 500 for index in range(count))


@pytest.mark.parametrize("checkpoint", [TINY_EDGE, TINY_NANO], ids=lambda path: path.name)
def test_mixed_jobs_equal_their_solo_answers(small_policy, observe, checkpoint):
    requests = [(observe("~" * length, scene), *rest) for scene, (length, *rest) in enumerate(REQUESTS)]
    alone, together = (small_policy(checkpoint, TildeTokenizer()) for _ in range(2))
    jobs, steps = [together.prepare(*request) for request in requests], []
    while waiting := [job for job in jobs if not job.done]:
        turn = len(steps) % len(waiting)
        timesteps = {job: job.trajectory.solver.timesteps[job.trajectory.step] for job in waiting}
        step = together.step(waiting[turn:] + waiting[:turn])
        steps.append((step, {timesteps[job] for job in step.jobs}))

    capacity = together.graphs.plan.capacity
    assert any(len(timesteps) > 1 for _, timesteps in steps)
    assert any(len({capacity(job.prompt_tokens) for job in step.jobs}) > 1 for step, _ in steps)
    assert max(step.shape.rows for step, _ in steps) == together.graphs.plan.max_rows
    assert {step.shape for step, _ in steps} <= set(together.graphs.plan.shapes())
    for job, request in zip(jobs, requests, strict=True):
        assert relative_error(together.finish(job).actions, alone.infer(*request).actions) <= TOLERANCE


def test_a_job_that_overflows_is_refused_and_spoils_no_other(small_policy, observe):
    policy, sampling = small_policy(tokenizer=TildeTokenizer()), Sampling(num_steps=2)
    good, bad = (policy.prepare(observe("~~~~"), seed, sampling) for seed in (1, 2))
    policy.step([bad])  # the state comes with the encoded image
    bad.trajectory.state[-64] = float("inf")
    while waiting := [job for job in (good, bad) if not job.done]:
        policy.step(sorted(waiting, key=lambda job: job.canvas is None))
    with pytest.raises(NonFiniteOutput):
        policy.finish(bad)
    assert max(shape.rows for shape, _ in policy.graphs.calls) == 4
    assert relative_error(policy.finish(good).actions, policy.infer(observe("~~~~"), 1, sampling).actions) <= TOLERANCE


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, True])
def test_a_bad_seed_is_refused(small_policy, observe, seed):
    with pytest.raises(InvalidInput, match="seed: .* from 0 to 4294967295"):
        small_policy().prepare(observe(), seed)
