"""π0.5 gives LeRobot's answers, and refuses what LeRobot gets wrong in silence."""

from dataclasses import replace

import numpy as np
import pytest
import tokenizers

from evenstep_policy.errors import InvalidInput
from evenstep_policy.graphs import Shape
from evenstep_policy.settings import Sampling
from tests.support.cases import TOLERANCE, relative_error
from tests.support.pi05 import CASES, LIBERO, SO101, load, shared_policy

USUAL = CASES["so101-usual"]
CUT = ["so101-prompt-cut-in-state", "libero-prompt-cut-in-task-25-steps"]
WITH_EOS = "so101-state-beyond-quantiles"


@pytest.fixture
def policy(engine_cache):
    return shared_policy(SO101, engine_cache)


def answers(policy, jobs):
    shapes = []
    while waiting := [job for job in jobs if not job.done]:
        shapes.append(policy.step(sorted(waiting, key=lambda job: bool(job.prefix))).shape)
    return [policy.finish(job).actions for job in jobs], shapes


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.rtc])
@pytest.mark.parametrize("backend", ["torch", pytest.param("onnxruntime", marks=pytest.mark.system)])
def test_a_case_gives_lerobots_text_tokens_and_actions(name, backend, engine_cache, monkeypatch):
    case = CASES[name]
    policy, expected = shared_policy(case.checkpoint, engine_cache, backend), case.expected
    assert policy.shown(case.typed_observation).text == expected["prompt"]
    if name in (*CUT, WITH_EOS):  # below the layer that refuses or escapes them
        encode = policy.tokenizer.encode
        plain = tokenizers.Tokenizer.from_str(policy.tokenizer.reader.to_str())
        as_lerobot = (lambda text: encode(text)[:200]) if name in CUT else (lambda text: plain.encode(text).ids)
        monkeypatch.setattr(policy.tokenizer, "encode", as_lerobot)
    job = policy.prepare(case.typed_observation, case.seed, case.sampling)
    assert list(job.tokens) == expected["token_ids"]
    (actions,), _ = answers(policy, [job])
    assert relative_error(actions, expected["actions"]) <= TOLERANCE
    assert relative_error(job.samples[0][0, :, : actions.shape[1]], expected["normalized_actions"]) <= TOLERANCE


@pytest.mark.parametrize("name", CUT)
def test_a_prompt_that_lerobot_would_cut_is_refused(name, engine_cache):
    with pytest.raises(InvalidInput, match=r"prompt: got \d+ tokens with the state, need at most 200"):
        shared_policy(CASES[name].checkpoint, engine_cache).prepare(CASES[name].typed_observation, 0)


@pytest.mark.parametrize("control", ["<eos>", "<bos>", "<pad>", "<image>"])
def test_a_control_token_in_a_task_stays_text(policy, control):
    tokens = policy.prepare(replace(USUAL.typed_observation, prompt=f"lift {control} it"), 0).tokens
    assert tokens[0] == 2 and all(5 <= token < 400 for token in tokens[1:])
    assert f"lift {control} it" in policy.tokenizer.reader.decode(tokens)


def test_a_camera_may_be_absent_only_if_it_is_optional(policy, tmp_path):
    observation = CASES["so101-missing-first-camera"].typed_observation
    with pytest.raises(InvalidInput, match=r"observation.images.wrist: missing.*cameras.optional"):
        load(SO101, tmp_path).policy.prepare(observation, 0)
    with pytest.raises(InvalidInput, match="observation.images.front: missing"):
        policy.prepare(replace(observation, images={"wrist": observation.images["front"]}), 0)
    with pytest.raises(InvalidInput, match="got one image, need wrist, front"):
        policy.prepare(replace(observation, image=observation.images["front"]), 0)


@pytest.mark.parametrize(
    ("name", "state", "problem"),
    [
        ("so101-usual", [np.nan] * 6, "NaN"),
        ("so101-usual", [3000.0] * 6, "need the training data's units"),
        ("libero-usual", [0.0] * 7, "need 8 values"),
        ("libero-usual", [-0.11, 0.07, 0.93, 3.08, -0.31, -0.05, 0.036, 900], "got 900 for state 8"),
    ],
)
def test_a_bad_state_is_refused(name, state, problem, engine_cache):
    observation = replace(CASES[name].typed_observation, state={"state": np.array([state])})
    with pytest.raises(InvalidInput, match=problem):
        shared_policy(CASES[name].checkpoint, engine_cache).prepare(observation, 0)


@pytest.mark.parametrize("name", ["guidance", "shift"])
def test_sampling_that_it_lacks_is_refused(policy, name):
    with pytest.raises(InvalidInput, match=f"{name}: pi05 has none"):
        policy.prepare(USUAL.typed_observation, 0, Sampling(**{name: 3}))


def test_requests_of_other_lengths_share_the_experts_call_and_other_step_counts_do_not(policy):
    cases = [CASES[f"so101-{name}"] for name in ("missing-first-camera", "3-steps", "usual")]
    actions, shapes = answers(policy, [policy.prepare(c.typed_observation, c.seed, c.sampling) for c in cases])
    assert all(relative_error(a, c.expected["actions"]) <= TOLERANCE for a, c in zip(actions, cases, strict=True))
    assert [shape.capacity for shape in shapes if shape.graph == "prefill"] == [320, 576, 576]
    assert shapes[-4:] == [Shape("denoise", 2, 576), *[Shape("denoise", 1, 576, "step")] * 3]


@pytest.mark.parametrize("num_steps", [None, 3])
def test_a_chunk_begins_with_the_committed_actions_and_the_rest_follows_them(policy, num_steps):
    committed, sampling = np.array(CASES["so101-picture-shapes"].expected["actions"][:4]), Sampling(num_steps)
    free = policy.infer(USUAL.typed_observation, 0, sampling).actions
    pinned = policy.infer(replace(USUAL.typed_observation, committed_actions=committed), 0, sampling).actions
    assert relative_error(pinned[:4], committed) <= 1e-6 < relative_error(pinned[4:], free[4:])


def test_the_switch_for_old_folders_pads_the_state_and_darkens_the_bars(policy):
    old, observation = policy.with_other_format(), USUAL.typed_observation
    assert old.shown(observation).text == USUAL.expected["prompt"].replace(";", " 128" * 26 + ";")
    pictures, before = (each.robot.pictures(observation) / 127.5 - 1 for each in (policy, old))
    is_bar = before == -3
    assert is_bar[:, 0].all() and (pictures[is_bar] == -1).all() and (pictures == before)[~is_bar].all()
    assert relative_error(old.infer(observation, USUAL.seed).actions, USUAL.expected["actions"]) > 1e-3


def test_every_length_has_a_planned_shape(engine_cache):
    plan = shared_policy(LIBERO, engine_cache).graphs.plan
    assert plan.buckets == (576, 720, 976)
    for length in range(1, 3 * 256 + 201):
        assert plan.holds(Shape("denoise", plan.rows_per_call(length), plan.capacity(length)))
