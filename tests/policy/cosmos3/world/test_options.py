"""Each option changes the result as it should: as diffusers' own does, or as doing the same by hand would."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos import pipeline_cosmos3_omni as reference

from evenstep_client import PolicyError
from evenstep_client.protocol.world import OPTION_FIELDS
from evenstep_client.v1 import world_model_pb2 as pb
from tests.support.cases import case, relative_error
from tests.support.world import FRAMES, HEIGHT, SIZE, WIDTH, Oracle, clip, encoded, pil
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

QUICK = OURS | {"num_steps": 1}
SMALL = {"width": WIDTH, "height": HEIGHT}
ARM = {"resolution": "80x48", "action_chunk_size": 8} | QUICK
DEPTH = {"depth": clip()}


@pytest.fixture(scope="module")
def client(sound_checkpoint):
    with serving(sound_checkpoint, "--max-pixels", 100_000) as client:
        yield client


@pytest.fixture(scope="module")
def oracle(sound_checkpoint):
    return Oracle(sound_checkpoint)


@pytest.fixture
def latents(client):
    return lambda prompt=PROMPT, **options: client.generate(prompt, **SIZE | QUICK | options).latents


def same(first, second):
    return np.array_equal(first, second)


def test_the_docs_have_a_row_for_every_option():
    page = (Path(__file__).parents[4] / "docs/world-options.md").read_text()
    listed = set(re.findall(r"`(\w+)", "".join(line.split("|")[2] for line in page.splitlines() if line[:1] == "|")))
    names = {field: name for name, field in OPTION_FIELDS.items()}
    assert {names.get(field, field) for field in pb.GenerationOptions.DESCRIPTOR.fields_by_name} <= listed


LASTS, MEASURES = "The video is 0.4 seconds long and is of 24 FPS.", "This video is of 48x80 resolution."


@pytest.mark.parametrize(
    ("options", "added", "added_to_negative"),
    [
        ({"describe_duration": True}, LASTS, LASTS.replace("is", "is not")),
        ({"describe_resolution": True, "negative_format": "same"}, MEASURES, MEASURES),
        ({"describe_format": True, "describe_duration": False, "negative_format": "none"}, MEASURES, ""),
    ],
)
def test_format_sentences(latents, options, added, added_to_negative):
    by_hand = latents(f"{PROMPT} {added}", negative_prompt=f"Blurry. {added_to_negative}")
    assert same(latents(negative_prompt="Blurry.", **options), by_hand)
    assert not same(latents(negative_prompt="Blurry."), by_hand)


def test_ones_own_system_text(latents):
    usual = latents(system_prompt=True)
    assert same(latents(system_text="You are a helpful assistant who will generate videos from a give prompt."), usual)
    assert not same(own := latents(system_text="Draw."), usual) and not same(own, latents())


def test_json_prompts_mean_the_same_however_they_are_indented(latents):
    fields = {"scene": ["blocks"] * 200}
    indented = json.dumps(fields, indent=100)  # more tokens than a prompt may have
    assert same(
        latents(f"\ufeff{indented}", negative_prompt=indented),  # as `read_text` gives a file from Windows
        latents(json.dumps(fields), negative_prompt=json.dumps(fields)),
    )


def test_an_aspect_ratio_is_a_field_of_a_json_prompt(oracle, client):
    result = client.generate('{"scene": "blocks"}', aspect_ratio="32:18", guidance=1, **SIZE, **OURS)
    fields = {"scene": "blocks", "duration": "0s", "fps": 24.0, "resolution": {"H": HEIGHT, "W": WIDTH}}
    caption = json.dumps(fields | {"aspect_ratio": "16,9"})
    assert_same(result, oracle.pipeline(caption, SEED, 10, guidance_scale=1, **THEIRS), "text_to_video")


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"image": clip(1, 0, 64, 48)[0]}, "1104x816"),
        ({"video": clip(5, 0, 32, 64)}, "672x1344"),
        ({"image": clip(1, 0, 64, 48)[0], "resolution": "480"}, "736x544"),
        ({"resolution": "480"}, "832x480"),
        ({"aspect_ratio": "9:16"}, "720x1280"),
        ({"resolution": "704", "aspect_ratio": "4,3", "frames": 1}, "1088x832"),
        ({"controls": DEPTH}, "1280x720"),
        ({"controls": DEPTH, "resolution": "480"}, "832x480"),
        ({"controls": DEPTH, "video": clip(9, 0, 48, 48)}, "960x960"),
    ],
)
def test_the_size_that_is_chosen(client, options, size):
    """This server's limit makes it name the size, rather than spend minutes on it."""
    with pytest.raises(PolicyError, match=f"got {size}, need at most 100000 pixels"):
        client.generate(PROMPT, **options)


def test_a_tier_and_a_shape_give_the_size_of_the_result(client):
    result = client.generate(PROMPT, frames=1, resolution="256", aspect_ratio="9:16", guidance=1, **QUICK)
    assert result.video.shape == (1, 320, 192, 3)


def test_further_outputs_go_on_with_the_same_generator(client, oracle):
    result = client.generate(PROMPT, num_outputs=2, **SIZE, **OURS)
    generator = torch.Generator().manual_seed(SEED)
    assert len(result.outputs) == 2
    for output in result.outputs:
        assert_same(output, oracle.pipeline(PROMPT, generator, 10, **THEIRS), "text_to_video")


@pytest.mark.parametrize(("seconds", "samples"), [(0.1, 4800), (1.01, 48480), (0.01, 2000)])
def test_the_sound_has_the_duration_asked_for_but_at_least_a_frames(client, seconds, samples):
    result = client.generate(PROMPT, sound=True, sound_duration=seconds, guidance=1, **SIZE, **QUICK)
    assert (result.sound.shape[1], len(result.video)) == (samples, FRAMES)
    assert result.sound[:, -100:].any()  # generated, not padded


def test_a_segment_of_a_video_is_as_that_segment_alone(client, latents):
    long = clip(30)
    assert same(latents(video=long, start_frame=7), latents(video=long[7:12]))
    assert same(latents(controls={"seg": long}, start_frame=7), latents(controls={"seg": long[7:16]}))
    chosen = client.inverse_dynamics(long, start_frame=7, frames=11, domain_name="av", **ARM).actions
    assert chosen.shape == (10, 9)
    assert same(chosen, client.inverse_dynamics(long[7:18], domain_name="av", **ARM).actions)


def test_a_cut_off_file_is_refused_before_any_work_unless_the_segment_ends_sooner(client):
    data, reports = encoded(clip(40), "matroska", "ffv1", "bgr0"), []
    cut, progress = data[: len(data) // 2], lambda *report: reports.append(report)
    with pytest.raises(PolicyError, match="video: got a damaged or cut-off file"):
        client.inverse_dynamics(cut, domain_name="av", progress=progress, **ARM)
    with pytest.raises(PolicyError, match="controls.depth: got a damaged or cut-off file"):
        client.generate(PROMPT, controls={"depth": cut}, chunk_frames=5, progress=progress, **SMALL, **QUICK)
    assert not [stage for stage, *_ in reports if stage != "queued"]
    assert len(client.inverse_dynamics(cut, frames=5, domain_name="av", **ARM).actions) == 4


def test_the_policy_mode_does_not_ignore_one_of_two_starts(client):
    with pytest.raises(PolicyError, match="image: cannot be combined with a video"):
        client._generate("PredictActions", {"image": clip()[0], "video": clip()}, ARM | {"domain_name": "av"})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"overlap_frames": 0}, {"num_conditional_frames": 0}),
        ({"overlap_frames": 6}, {"num_conditional_frames": 6}),
        (
            {"source_frames": 5, "video": clip(13, 50), "control_guidance_interval": (900, 990)},
            {
                "num_first_chunk_conditional_frames": 5,
                "video": pil(clip(13, 50)),
                "control_guidance_interval": (900, 990),
            },
        ),
    ],
    ids=["no overlap", "long overlap", "source frames and an interval"],
)
def test_transfer_options_that_diffusers_has(client, oracle, ours, theirs):
    result = client.generate(PROMPT, controls={"depth": clip(13)}, chunk_frames=FRAMES, **SMALL, **OURS, **ours)
    usual = {"guidance_scale": 3, "control_guidance": 1.5, "num_video_frames_per_chunk": FRAMES, "fps": 24}
    usual |= transfer_prompts("depth", "0.4", 24) | THEIRS | {"num_frames": None}
    assert_same(
        result, oracle.transfer(seed=SEED, control_videos={"depth": pil(clip(13))}, **usual, **theirs), "transfer"
    )


def test_several_controls_have_their_own_defaults_and_relative_weights(latents):
    controls = {"seg": clip(9, 40), "edge": clip()}
    usual = latents(controls=controls)
    assert same(
        usual, latents(controls=controls, guidance=6, control_guidance=1, control_weights={"edge": 4, "seg": 4})
    )
    weighted = latents(controls=controls, control_weights={"edge": 3})
    assert same(weighted, latents(controls=controls, control_weights={"edge": 0.75, "seg": 0.25}))
    assert not same(weighted, usual)


def test_a_control_of_weight_zero_has_no_say(latents):
    plain = {"describe_controls": False, "guidance": 1, "control_guidance": 1}
    weighted = latents(controls={"seg": clip(9, 40), "edge": clip()}, control_weights={"edge": 0}, **plain)
    alone, other = (latents(controls={"seg": video}, **plain) for video in (clip(9, 40), clip()))
    assert relative_error(weighted, alone) <= TOLERANCE < relative_error(weighted, other)


@pytest.mark.parametrize("short", ["edge", "seg"])
def test_a_shorter_control_is_played_backwards(latents, short):
    controls = {"edge": clip(), "seg": clip(9, 40)}
    by_hand = controls | {short: clip(4)[[0, 1, 2, 3, 3, 2, 1, 1, 2]]}
    assert same(latents(controls=controls | {short: clip(4)}), latents(controls=by_hand))


def test_an_image_as_a_control_gives_an_image_or_is_held(client, latents):
    still = {"depth": clip(1)}
    assert client.generate(PROMPT, controls=still, **SMALL, **QUICK).latents.shape[1] == 1
    assert same(latents(controls=still), latents(controls={"depth": clip(1).repeat(FRAMES, 0)}))


def test_transfers_sentences_can_be_left_out(latents):
    by_hand = transfer_prompts("depth", "0.4", 24)
    assert same(
        latents(controls=DEPTH, describe_format=False, describe_controls=False, **by_hand), latents(controls=DEPTH)
    )


def test_positions_of_their_own_change_only_the_branch_that_has_controls(latents):
    with_controls, without = ({"controls": DEPTH, "guidance": 1, "control_guidance": scale} for scale in (1, 0))
    assert not same(latents(share_positions=False, **with_controls), latents(**with_controls))
    assert same(latents(share_positions=False, **without), latents(**without))


def test_the_source_and_the_controls_are_shown_beside_the_result(client):
    task = {"video": clip(11, 50), "controls": {"depth": clip(11)}, "chunk_frames": 5, **SMALL, **QUICK}
    plain = client.generate(PROMPT, **task).video
    shown = client.generate(PROMPT, show_source=True, show_controls=True, **task).video
    assert same(shown, np.concatenate([clip(11, 50), clip(11), plain], 2))
    assert same(client.generate(PROMPT, show_source=True, **task).video, np.concatenate([clip(11, 50), plain], 2))


def test_presets_change_the_computed_controls(client):
    def control(kind, **preset):
        task = {"video": clip(1), "controls": {kind: None}, "show_controls": True, "guidance": 1}
        return client.generate(PROMPT, **task, **SMALL, **QUICK, **preset).video[0, :, :WIDTH].astype(int)

    many, few = (control("edge", edge_threshold=preset).sum() for preset in ("very_low", "very_high"))
    assert many > control("edge").sum() > few
    slight, strong = (abs(control("blur", blur_strength=preset) - clip(1)).mean() for preset in ("very_low", "high"))
    assert same(control("blur", blur_strength="none"), clip(1)[0]) and 0 < slight < strong


@pytest.fixture
def small_canvas(monkeypatch):
    """Our options for the canvas that diffusers then has as its tier 256."""
    monkeypatch.setitem(reference._ACTION_RESOLUTION_BINS, "256", {"0.6": (64, 112)})
    return ROBOT | OURS | {"resolution": "112x64", "action_chunk_size": 8}


def test_a_long_plan_is_rolled_out_from_each_chunks_last_frame(client, oracle, small_canvas):
    image, rest = clip(1, 0, 88, 52)[0], -ACTIONS[:6]  # the generated frames are cut to 80x48
    result = client.forward_dynamics(image, np.concatenate([ACTIONS, rest]), PROMPT, **small_canvas)
    first = client.forward_dynamics(image, ACTIONS, PROMPT, **small_canvas)
    assert len(result.video) == 15 and same(result.video[:9], first.video)
    torch.randn(first.latents.shape, generator=(generator := torch.Generator().manual_seed(SEED)))
    action = reference.CosmosActionCondition(
        "forward_dynamics", 8, ROBOT["domain_name"], 256, torch.tensor(rest), pil(first.video)[-1]
    )
    latents, frames, _ = oracle.pipeline(
        PROMPT, generator, 5, action=action, guidance_scale=1, num_inference_steps=STEPS
    )
    assert relative_error(result.latents[:, 3:], latents) <= TOLERANCE
    assert abs(result.video[9:].astype(int) - frames[1:7]).max() <= 1


def test_chunks_share_an_action_where_each_frame_has_its_own(client):
    task = ARM | {"action_chunk_size": 5, "action_offset": 0, "domain_name": "umi"}
    result = client.forward_dynamics(clip()[0], np.ones((10, 10)), **task)
    assert (len(result.video), result.latents.shape[1]) == (10, 3 * 2)


def test_a_video_starts_a_plan_from_the_chosen_frame(client):
    task = {"actions": ACTIONS, "start_frame": 3, "video": clip()}
    from_video = client._generate("ForwardDynamics", task, ARM | {"domain_name": "umi"})
    assert same(from_video.latents, client.forward_dynamics(clip()[3], ACTIONS, domain_name="umi", **ARM).latents)


def test_widths_come_from_the_option_the_plan_or_the_domain(client):
    def width(**options):
        return client.predict_actions(clip()[0], PROMPT, **ARM, **options).actions.shape[1]

    assert [width(domain_name="av"), width(domain_name="8"), width(domain_name="av", action_width=4)] == [9, 10, 4]
    for domain, values in (("droid_lerobot", 8), ("libero", 13), ("hand_pose", 57)):
        assert len(client.forward_dynamics(clip()[0], np.ones((3, values)), domain_name=domain, **ARM).video) == 4


def test_a_domain_may_be_a_number(client):
    named, number, other = (
        client.predict_actions(clip()[0], PROMPT, domain_name=domain, **ARM).actions for domain in ("av", 1, 2)
    )
    assert same(named, number) and not same(number, other)


def test_a_json_task_is_the_caption_itself(client):
    view = "This video is captured from a first-person perspective looking at the scene."
    caption = {"cinematography": {"framing": view}, "actions": [{"time": "0:00-0:00", "description": PROMPT}]}
    caption |= {"duration": "9s", "fps": 1, "resolution": None, "aspect_ratio": "16,9"}
    words, fields = (
        client.predict_actions(clip()[0], prompt, domain_name="av", **ARM).actions
        for prompt in (PROMPT, json.dumps(caption, indent=2))
    )
    assert same(words, fields)


def test_actions_may_have_a_rate_of_their_own(client, oracle, small_canvas, monkeypatch):
    positions = reference.get_3d_mrope_ids_vae_tokens

    def slower(**given):  # diffusers has one rate, and only its actions have an offset
        return positions(**given | ({"fps": 2} if given.get("start_frame_offset") else {}))

    result, usual = (client.predict_actions(clip()[0], PROMPT, action_fps=rate, **small_canvas) for rate in (2, None))
    monkeypatch.setattr(reference, "get_3d_mrope_ids_vae_tokens", slower)
    action = reference.CosmosActionCondition("policy", 8, ROBOT["domain_name"], 256, image=pil(clip())[0])
    expected = oracle.pipeline(PROMPT, SEED, 5, action=action, guidance_scale=1, num_inference_steps=STEPS)[2].action[0]
    assert relative_error(result.actions, expected) <= TOLERANCE < relative_error(usual.actions, expected)


def flipped(actions):
    return np.concatenate([actions[:, :7], 1 - actions[:, 7:]], 1)


def test_in_robot_units_a_chunk_from_infer_is_tried_as_it_is(client):
    chunk, image = client.infer(case("edge-small").observation)["actions"], clip()[0]
    by_hand = ARM | {"domain_name": "droid_lerobot", "fps": 15, "action_width": 8}
    tried = client.forward_dynamics(image, chunk[:8], robot_units=True, **ARM)
    assert same(tried.latents, client.forward_dynamics(image, flipped(chunk[:8]), **by_hand).latents)
    assert not same(tried.latents, client.forward_dynamics(image, chunk[:8], **by_hand).latents)
    for call, media in ((client.inverse_dynamics, clip()), (client.predict_actions, image)):
        assert same(
            call(media, PROMPT, robot_units=True, **ARM).actions, flipped(call(media, PROMPT, **by_hand).actions)
        )
