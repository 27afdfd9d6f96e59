"""Each mode through a real server and the public client, against diffusers from the same seed."""

import json

import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition
from PIL import Image

from evenstep_client import PolicyError
from evenstep_policy.cosmos3.world import controls
from evenstep_policy.robots.built_in import DROID
from tests.support.cases import TINY_EDGE, case, relative_error
from tests.support.world import FRAMES, HEIGHT, SIZE, WIDTH, Oracle, clip, pil
from tests.support.world_server import (
    ACTIONS,
    OURS,
    PROMPT,
    ROBOT,
    SEED,
    STEPS,
    THEIRS,
    TOLERANCE,
    assert_same,
    serving,
    transfer_prompts,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nano(sound_checkpoint):
    """Two of the geometries are planned, and the rest run on the eager tower."""
    with serving(sound_checkpoint, "--geometries", "video:80x48x9, transfer:80x48x9") as client:
        yield client, Oracle(sound_checkpoint)


@pytest.fixture(scope="module")
def edge():
    with serving(TINY_EDGE, "--decode-video") as client:
        yield client, Oracle(TINY_EDGE)


@pytest.fixture(scope="module")
def distilled(distilled_checkpoint):
    with serving(distilled_checkpoint) as client:
        yield client, Oracle(distilled_checkpoint)


@pytest.mark.parametrize(("family", "guidance", "shift"), [("nano", 6, 10), ("edge", 5, 3)])
def test_text_to_video(request, family, guidance, shift):
    client, oracle = request.getfixturevalue(family)
    result = client.generate(PROMPT, **SIZE | {"frames": 6}, **OURS)  # rounds up
    assert_same(result, oracle.pipeline(PROMPT, SEED, shift, guidance_scale=guidance, **THEIRS), "text_to_video")
    assert (result.forward_passes, result.fps, result.seed, result.sound) == (2 * STEPS, 24, SEED, None)


@pytest.mark.parametrize("frames", [1, FRAMES])
def test_format_sentences_the_system_prompt_and_a_negative_prompt(nano, frames):
    client, oracle = nano
    asked = {"describe_format": True, "system_prompt": True, "guidance_interval": (0, 1000), "shift": 2, "guidance": 6}
    result = client.generate(PROMPT, negative_prompt="blurry", fps=10, **SIZE | {"frames": frames}, **OURS, **asked)
    flags = dict.fromkeys(("use_system_prompt", "add_resolution_template", "add_duration_template"), True)
    expected = oracle.pipeline(
        PROMPT, SEED, 2, negative_prompt="blurry", fps=10, **THEIRS | {"num_frames": frames}, **flags
    )
    assert_same(result, expected, "text_to_image" if frames == 1 else "text_to_video")


def test_a_json_prompt_gets_its_format_as_fields(nano):
    client, oracle = nano
    prompt = {"scene": "blocks", "aspect_ratio": "1,1"}
    result = client.generate(json.dumps(prompt, indent=2), guidance=1, fps=4, **SIZE, **OURS)
    fields = {"aspect_ratio": "16,9", "duration": "2s", "fps": 4.0, "resolution": {"H": HEIGHT, "W": WIDTH}}
    expected = oracle.pipeline(json.dumps(prompt | fields), SEED, 10, guidance_scale=1, fps=4, **THEIRS)
    assert_same(result, expected, "text_to_video")


def test_text_to_image_is_guided_only_from_timestep_400_up(edge):
    def stop_guiding(pipeline, index, timestep, tensors):
        following = pipeline.scheduler.timesteps[index + 1 :]
        pipeline._guidance_scale = 7 if len(following) and following[0] >= 400 else 1
        return tensors

    client, oracle = edge
    result = client.generate(PROMPT, **SIZE | {"frames": 1}, **OURS | {"num_steps": 8})
    arguments = THEIRS | {"num_frames": 1, "num_inference_steps": 8, "guidance_scale": 7}
    assert_same(result, oracle.pipeline(PROMPT, SEED, 3, stop_guiding, **arguments), "text_to_image")
    assert result.forward_passes == 15
    first_only = client.generate(PROMPT, guidance_interval=(999, 999), **SIZE | {"frames": 1}, **OURS)
    assert first_only.forward_passes == STEPS + 1


@pytest.mark.parametrize("size", [(WIDTH, HEIGHT), (150, 131), (61, 20)])
def test_image_to_video(nano, size):
    client, oracle = nano
    image = clip(1, 0, *size)[0]
    result = client.generate(PROMPT, image=image, **SIZE, **OURS)
    assert_same(result, oracle.pipeline(PROMPT, SEED, 10, image=Image.fromarray(image), **THEIRS), "image_to_video")


@pytest.mark.parametrize(("length", "clean", "from_end"), [(12, None, None), (12, [0, 2], True), (3, None, True)])
def test_video_to_video(nano, length, clean, from_end):
    client, oracle = nano
    result = client.generate(PROMPT, video=clip(length), clean_latent_frames=clean, from_end=from_end, **SIZE, **OURS)
    asked = {"condition_frame_indexes_vision": clean or (0, 1), "condition_video_keep": "last" if from_end else "first"}
    expected = oracle.pipeline(PROMPT, SEED, 10, video=pil(clip(length)), use_system_prompt=True, **THEIRS, **asked)
    assert_same(result, expected, "video_to_video")


@pytest.mark.parametrize("image", [None, pil(clip())[0]], ids=["text", "image"])
def test_video_with_sound(nano, image):
    client, oracle = nano
    result = client.generate(PROMPT, image=image, sound=True, **SIZE, **OURS)
    expected = oracle.pipeline(PROMPT, SEED, 10, image=image, enable_sound=True, **THEIRS)
    assert_same(result, expected, "video_with_sound")
    assert result.sample_rate == 48000 and result.sound.shape[1] == 48000 * FRAMES / 24 < expected[2].sound.shape[1]
    assert relative_error(result.sound, expected[2].sound[:, : result.sound.shape[1]]) <= TOLERANCE
    assert (
        relative_error(client.generate(PROMPT, image=image, sound=True, **SIZE, num_steps=1).sound, result.sound)
        > 10 * TOLERANCE
    )


@pytest.mark.parametrize(
    ("kind", "length", "guidance", "control_guidance", "fps"),
    [
        ("edge", 9, 3, 1.5, 24),
        ("blur", 3, 3, 1.5, 24),
        ("depth", 20, 3, 1.5, 24),
        ("seg", 9, 3, 2, 24),
        ("wsm", 9, 1, 3, 10),
    ],
)
def test_transfer(nano, kind, length, guidance, control_guidance, fps):
    client, oracle = nano
    videos = {kind: clip(length)}
    result = client.generate(PROMPT, controls=videos, width=WIDTH, height=HEIGHT, chunk_frames=FRAMES, **OURS)
    expected = oracle.transfer(
        seed=SEED,
        control_videos={kind: pil(videos[kind])},
        num_video_frames_per_chunk=FRAMES,
        guidance_scale=guidance,
        control_guidance=control_guidance,
        fps=fps,
        **transfer_prompts(kind, f"{FRAMES / fps:.1f}", fps),
        **THEIRS | {"num_frames": None},
    )
    assert_same(result, expected, "transfer")
    assert (len(result.video), result.fps) == (length, fps)


@pytest.mark.parametrize("kind", ["edge", "blur"])
def test_a_control_is_computed_from_a_video(nano, kind):
    computed = nano[0].generate(PROMPT, video=clip(), controls={kind: None}, **SIZE, **OURS)
    given = nano[0].generate(PROMPT, controls={kind: list(map(controls.COMPUTED[kind], clip()))}, **SIZE, **OURS)
    assert np.array_equal(computed.latents, given.latents)


def test_edges_outline_a_shape_and_blur_softens_it():
    image = np.zeros((100, 200, 3), np.uint8)
    image[:, 100:] = 255
    rows, columns = np.nonzero(controls.edges(image)[..., 0])
    assert len(rows) == 100 and set(columns) <= {99, 100}
    row = controls.blur(image)[50, :, 0].astype(int)
    assert (row[0], row[-1]) == (0, 255) and np.diff(row).max() < 64


@pytest.mark.parametrize("family", ["nano", "edge"])
def test_forward_dynamics(request, family):
    client, oracle = request.getfixturevalue(family)
    result = client.forward_dynamics(clip()[0], ACTIONS, PROMPT, action_chunk_size=8, **ROBOT, **OURS)
    action = CosmosActionCondition(
        "forward_dynamics", 8, ROBOT["domain_name"], 256, torch.tensor(ACTIONS), pil(clip())[0]
    )
    expected = oracle.pipeline(PROMPT, SEED, 5, action=action, guidance_scale=1, num_inference_steps=STEPS)
    assert_same(result, expected, "forward_dynamics")


def test_the_policy_mode(nano):
    client, oracle = nano
    result = client.predict_actions(clip()[0], PROMPT, action_chunk_size=8, **ROBOT, **OURS)
    action = CosmosActionCondition("policy", 8, ROBOT["domain_name"], 256, image=pil(clip())[0])
    expected = oracle.pipeline(PROMPT, SEED, 5, action=action, guidance_scale=1, num_inference_steps=STEPS)
    assert_same(result, expected, "policy")
    assert result.actions.shape == (8, 10) and relative_error(result.actions, expected[2].action[0]) <= TOLERANCE


def test_a_plan_of_any_length_gives_a_frame_for_each_action(edge):
    quick = {"domain_name": "pusht", "resolution": "80x48", "num_steps": 1, "return_latents": True}
    results = [edge[0].forward_dynamics(clip()[0], np.ones((rows, 2)), **quick) for rows in (3, 18)]
    assert [(len(each.video), each.latents.shape[1]) for each in results] == [(4, 5), (19, 6)]


def test_inverse_dynamics_labels_a_long_video_a_chunk_at_a_time(edge):
    client, oracle = edge
    result = client.inverse_dynamics(
        clip(14), PROMPT, action_chunk_size=8, action_width=10, view="wrist_view", **ROBOT, **OURS
    )
    generator, expected = torch.Generator().manual_seed(SEED), []
    for frames in (clip(14)[:9], clip(14)[8:]):
        action = CosmosActionCondition(
            "inverse_dynamics", 8, ROBOT["domain_name"], 256, video=pil(frames), view_point="wrist_view"
        )
        arguments = {"action": action, "guidance_scale": 1, "num_inference_steps": STEPS}
        expected.append(oracle.pipeline(PROMPT, generator, 5, **arguments)[2].action[0])
    assert (result.mode, result.video) == ("inverse_dynamics", None)
    assert relative_error(result.actions, torch.cat(expected)[:13]) <= TOLERANCE


def test_an_action_offset_of_zero_gives_each_frame_its_own_action(edge, monkeypatch):
    from diffusers.pipelines.cosmos import pipeline_cosmos3_omni as module

    client, oracle = edge
    result = client.inverse_dynamics(
        clip(), PROMPT, action_chunk_size=9, action_offset=0, action_width=10, **ROBOT, **OURS
    )
    # diffusers has only offset 1. So move its actions back a tick, and hand it noise for one more of them.
    positions, prepare = module.get_3d_mrope_ids_vae_tokens, module.Cosmos3OmniPipeline.prepare_latents

    def with_nine_actions(pipeline, **arguments):
        prepared = list(prepare(pipeline, **arguments))
        generator = torch.Generator().manual_seed(SEED)
        torch.randn(prepared[0].shape, generator=generator)
        prepared[2], prepared[7] = torch.randn(9, 64, generator=generator) * (torch.arange(64) < 10), torch.zeros(9, 1)
        return prepared

    monkeypatch.setattr(
        module, "get_3d_mrope_ids_vae_tokens", lambda **given: positions(**given | {"start_frame_offset": 0})
    )
    monkeypatch.setattr(module.Cosmos3OmniPipeline, "prepare_latents", with_nine_actions)
    action = CosmosActionCondition("inverse_dynamics", 8, ROBOT["domain_name"], 256, video=pil(clip()))
    expected = oracle.pipeline(PROMPT, SEED, 5, action=action, guidance_scale=1, num_inference_steps=STEPS)
    assert relative_error(result.actions, expected[2].action[0]) <= TOLERANCE


@pytest.mark.parametrize(
    ("image", "frames", "mode"), [(None, 1, "text_to_image"), (pil(clip())[0], 9, "image_to_video")]
)
def test_a_distilled_checkpoint(distilled, image, frames, mode):
    client, oracle = distilled
    result = client.generate(PROMPT, image=image, **SIZE | {"frames": frames}, seed=SEED, return_latents=True)
    assert_same(
        result, oracle.distilled(PROMPT, SEED, image=image, width=WIDTH, height=HEIGHT, num_frames=frames), mode
    )
    assert result.forward_passes == 4


def diffusers_rollout(oracle, observation, monkeypatch):
    """Its policy mode, given NVIDIA's noise and caption, and the row of state that it has no place for."""
    from diffusers.pipelines.cosmos import pipeline_cosmos3_omni as module

    positions, prepare = module.get_3d_mrope_ids_vae_tokens, module.Cosmos3OmniPipeline.prepare_latents

    def as_on_nvidias_server(pipeline, **arguments):
        prepared = list(prepare(pipeline, **arguments))
        video, rows = (np.random.RandomState(SEED).standard_normal(shape) for shape in ((48, 9, 6, 8), (33, 64)))
        rows[0, :7] = np.ravel(observation["observation/joint_position"])
        rows[0, 7], rows[:, 8:] = 1 - observation["observation/gripper_position"].item(), 0
        prepared[0][0, :, 1:], prepared[2] = torch.tensor(video[:, 1:]), torch.tensor(rows).float()
        prepared[7], prepared[10], prepared[11] = (torch.arange(33)[:, None] == 0).float(), 8, [0]
        return prepared

    monkeypatch.setattr(
        module, "get_3d_mrope_ids_vae_tokens", lambda **given: positions(**given | {"start_frame_offset": 0})
    )
    monkeypatch.setattr(module.Cosmos3OmniPipeline, "prepare_latents", as_on_nvidias_server)
    monkeypatch.setitem(module._ACTION_RESOLUTION_BINS, "256", {"0.75": (96, 128)})
    view = f"{module._ACTION_VIEWPOINT_TEMPLATES['concat_view']} {DROID.caption.view}"
    monkeypatch.setitem(module._ACTION_VIEWPOINT_TEMPLATES, "concat_view", view)
    image = Image.fromarray(observation["observation/image"])
    action = CosmosActionCondition("policy", 32, "droid_lerobot", 256, image=image, view_point="concat_view")
    return oracle.pipeline(PROMPT, SEED, 5, action=action, guidance_scale=1, num_inference_steps=4, fps=15)[1]


def test_a_rollout_is_diffusers_video_from_the_same_noise(edge, monkeypatch):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    (client, oracle), image = edge, clip(1, 0, 128, 96)[0]
    observation = case("edge-small").observation | {"observation/image": image, "prompt": PROMPT, "seed": SEED}
    result = client.infer(observation, return_video=True)
    assert np.array_equal(result["actions"], (plain := client.infer(observation))["actions"]) and "video" not in plain
    assert np.array_equal(
        WebsocketClientPolicy(f"ws://{client.server.openpi_address}").infer(observation)["video"], result["video"]
    )
    unguided = client.infer(observation, return_video=True, guidance=1)
    expected = diffusers_rollout(oracle, observation, monkeypatch)
    assert unguided["video"].shape == (33, 96, 128, 3)
    assert np.abs(unguided["video"].astype(int) - expected).max() <= 1 < expected.std()


def test_the_modes_on_offer(nano, edge, distilled):
    everywhere = {"policy", "rollout", "text_to_image", "text_to_video", "image_to_video"}
    everywhere |= {"forward_dynamics", "inverse_dynamics"}
    assert set(edge[0].info()["modes"]) == everywhere
    assert set(nano[0].info()["modes"]) == everywhere | {"video_to_video", "video_with_sound", "transfer"}
    assert distilled[0].info()["modes"] == ["text_to_image", "image_to_video"]
    with pytest.raises(PolicyError, match="cannot drive a robot") as refused:
        distilled[0].infer(case("edge-small").observation)
    assert refused.value.reason == "NOT_A_POLICY"


IMAGE, VIDEO, DEPTH = {"image": clip()[0]}, {"video": clip()}, {"controls": {"depth": clip()}}
PLAN = {"actions": ACTIONS, **IMAGE, **ROBOT}
LABEL = {**VIDEO, **ROBOT, "action_width": 10}
LONG = np.zeros((402, 16, 16, 3), np.uint8)
REFUSED = [
    ("nano", "Generate", {"sound": True, "frames": 1}, "sound: cannot be combined with image output"),
    ("nano", "ForwardDynamics", {"sound": True, **PLAN}, "sound: cannot be combined with actions"),
    ("nano", "InverseDynamics", {"sound": True, **LABEL}, "sound: cannot be combined with actions"),
    ("nano", "Generate", {"sound": True, **DEPTH}, "sound: cannot be combined with transfer"),
    ("nano", "ForwardDynamics", DEPTH | PLAN, "controls: cannot be combined with actions"),
    ("nano", "Generate", DEPTH | IMAGE, "controls: cannot be combined with an image"),
    ("nano", "Generate", IMAGE | VIDEO, "image: cannot be combined with a video"),
    ("nano", "Generate", IMAGE | {"frames": 1}, "frames: cannot be combined with an input"),
    ("nano", "InverseDynamics", LABEL | {"actions": ACTIONS}, "actions: cannot be combined with inverse"),
    ("edge", "Generate", {"sound": True}, "got video_with_sound, but Edge"),
    ("edge", "Generate", DEPTH, "got transfer, but Edge"),
    ("edge", "Generate", VIDEO, "got video_to_video, but Edge"),
    ("distilled", "Generate", {}, "got text_to_video, but a distilled checkpoint does only"),
    ("distilled", "ForwardDynamics", PLAN, "got forward_dynamics, but a distilled"),
    ("distilled", "Generate", {"frames": 1, "guidance": 3}, "guidance: a distilled checkpoint"),
    ("distilled", "Generate", {"frames": 1, "num_steps": 9}, "num_steps: a distilled checkpoint takes its own 4"),
    ("distilled", "Generate", {"frames": 1, "negative_prompt": "x"}, "negative_prompt: a distilled"),
    ("nano", "Generate", PLAN, "actions: ForwardDynamics needs them"),
    ("nano", "ForwardDynamics", IMAGE, "actions: ForwardDynamics needs them"),
    ("nano", "ForwardDynamics", {"actions": ACTIONS, **ROBOT}, "image: missing"),
    ("nano", "ForwardDynamics", PLAN | {"domain_name": None}, "domain_name: missing"),
    ("nano", "ForwardDynamics", PLAN | {"actions": ACTIONS.T}, "actions: .*rows of 10 values.* looks transposed"),
    ("nano", "ForwardDynamics", PLAN | {"actions": ACTIONS[:, :7]}, "actions: .*state action_width for a fine-tune"),
    ("nano", "ForwardDynamics", PLAN | {"action_width": 9}, r"actions: got shape \(8, 10\), need rows of 9 values"),
    ("nano", "ForwardDynamics", PLAN | {"domain_name": "1"}, "actions: .*need rows of 9 values for 1"),
    ("nano", "ForwardDynamics", PLAN | {"domain_name": "999"}, "domain_name: this checkpoint has no weights for 999"),
    ("nano", "ForwardDynamics", PLAN | {"domain_name": "toaster"}, "domain_name: got 'toaster'"),
    ("nano", "ForwardDynamics", PLAN | {"robot_units": True}, "domain_name: .*robot_units are those of droid_lerobot"),
    ("nano", "ForwardDynamics", PLAN | {"start_frame": 2}, "start_frame: .*the input is an image"),
    ("nano", "PredictActions", ROBOT, "image: missing; need the image"),
    ("distilled", "PredictActions", IMAGE | ROBOT, "got policy, but a distilled"),
    ("distilled", "Generate", {"frames": 1, "step_cache_threshold": 0.1}, "step_cache_threshold: a distilled"),
    ("nano", "InverseDynamics", LABEL | {"start_frame": 9}, "start_frame: got 9, but an input has 9 frames"),
    ("nano", "InverseDynamics", LABEL | {"start_frame": 8}, "video: got one frame, need"),
    ("nano", "InverseDynamics", LABEL | {"video": LONG}, "video: got 402 frames, need at most 401; choose a segment"),
    ("nano", "ForwardDynamics", PLAN | {"actions": ACTIONS * np.nan}, "actions: got NaN"),
    (
        "nano",
        "ForwardDynamics",
        PLAN | {"actions": np.ones((8, 65)), "action_width": 65},
        "action_width: got 65, need at most 64",
    ),
    ("nano", "ForwardDynamics", PLAN | {"width": 64}, "width: forward_dynamics does not use it"),
    ("nano", "InverseDynamics", VIDEO | {"domain_name": "libero"}, "action_width: missing"),
    ("nano", "InverseDynamics", LABEL | {"action_chunk_size": 6}, "action_chunk_size: got 6, need a multiple of 4"),
    ("nano", "InverseDynamics", LABEL | {"action_chunk_size": 404}, "action_chunk_size: got 404, need at most 400"),
    ("nano", "InverseDynamics", LABEL | {"frames": 402}, "frames: got 402, need at most 401"),
    ("nano", "Generate", DEPTH | {"frames": 402}, "frames: got 402, need at most 401"),
    ("nano", "InverseDynamics", LABEL | {"video": clip(1)}, "video: got one frame"),
    ("nano", "InverseDynamics", LABEL | {"resolution": "2048x2048"}, "resolution: got 2048x2048"),
    ("nano", "InverseDynamics", LABEL | {"view": "above"}, "view: got 'above'"),
    ("nano", "Generate", {"controls": {"depth": None}, **VIDEO}, "controls.depth: .*only edge and blur"),
    ("nano", "Generate", {"controls": {"edge": None}}, "controls.edge: got no video"),
    ("nano", "Generate", {"controls": {"normals": clip()}}, "controls: got 'normals'"),
    ("nano", "Generate", DEPTH | {"control_weights": {"edge": 1}}, "control_weights: got 'edge', need one of depth"),
    ("nano", "Generate", DEPTH | {"control_weights": {"depth": 0}}, "control_weights: got only zeros"),
    ("nano", "Generate", DEPTH | {"control_weights": {"depth": -1}}, "control_weights.depth: got -1"),
    ("nano", "Generate", DEPTH | {"control_guidance_interval": (9, 1)}, "control_guidance_interval: .*lower timestep"),
    ("nano", "Generate", DEPTH | {"edge_threshold": "low"}, "edge_threshold: applies only where"),
    ("nano", "Generate", VIDEO | {"controls": {"blur": None}, "blur_strength": "x"}, "blur_strength: got 'x'"),
    ("nano", "Generate", DEPTH | {"source_frames": 1}, "source_frames: needs the source"),
    ("nano", "Generate", DEPTH | {"chunk_frames": 5, "overlap_frames": 5}, "overlap_frames: got 5, need fewer"),
    ("nano", "Generate", {"controls": {"depth": LONG}}, "controls.depth: got 402 frames"),
    ("nano", "Generate", VIDEO | {"from_end": True, "start_frame": 1}, "start_frame: cannot be combined with from_end"),
    ("nano", "Generate", {"resolution": "480", **SIZE}, "resolution: cannot be combined with a width"),
    ("nano", "Generate", {"resolution": "1080"}, "resolution: got '1080', need one of 256"),
    ("nano", "Generate", {"aspect_ratio": "1:1", **SIZE}, "aspect_ratio: .*80x48, which the model knows as 16,9"),
    ("nano", "Generate", {"aspect_ratio": "21:9"}, "aspect_ratio: .*would be 1280x720"),
    ("nano", "Generate", {"aspect_ratio": "wide"}, "aspect_ratio: got 'wide'"),
    ("nano", "Generate", {"negative_format": "all"}, "negative_format: got 'all'"),
    ("nano", "Generate", {"system_text": "x", "system_prompt": False}, "system_text: cannot be combined"),
    ("nano", "Generate", {"system_text": "x" * 300_000}, "system_text: got 300000 bytes"),
    ("nano", "Generate", {"sound_duration": 1}, "sound_duration: text_to_video does not use it"),
    ("nano", "Generate", {"sound": True, "sound_duration": 60}, "sound_duration: got 60, need at most"),
    ("nano", "Generate", {"num_outputs": 17}, "num_outputs: got 17"),
    ("nano", "Generate", VIDEO | {"frames": 5}, "clean_latent_frames: got .* but not all"),
    ("nano", "Generate", {"control_guidance": 2}, "control_guidance: text_to_video does not use it"),
    ("nano", "Generate", {"width": 100}, "width: got 100, need a multiple of 16"),
    ("nano", "Generate", {"width": 4096, "height": 4096}, "need at most 1048576 pixels"),
    ("nano", "Generate", {"frames": 402}, "frames: got 405 .* at most 401"),
    ("nano", "Generate", {"num_steps": 101}, "num_steps: got 101"),
    ("nano", "Generate", {"fps": 0}, "fps: got 0"),
    ("nano", "Generate", {"guidance_interval": (900, 100)}, "guidance_interval: .*lower timestep first"),
    ("nano", "Generate", {"video": b"#EXTM3U\n#EXTINF:1,\nclip.mp4\n"}, "video: got 28 bytes that do not decode"),
    ("nano", "Generate", {"negative_prompt": "x" * 300_000}, "negative_prompt: got 300000 bytes"),
]


@pytest.mark.parametrize(("family", "rpc", "values", "cause"), REFUSED, ids=[each[3] for each in REFUSED])
def test_a_refusal_names_its_cause(request, family, rpc, values, cause):
    inputs = {name: value for name, value in values.items() if name in ("image", "video", "actions")}
    options = {name: value for name, value in values.items() if name not in inputs}
    with pytest.raises(PolicyError, match=f"INVALID_ARGUMENT: .*{cause}") as refused:
        request.getfixturevalue(family)[0]._generate(rpc, inputs, options | {"timeout": 60})
    assert refused.value.reason == "INVALID_INPUT"
