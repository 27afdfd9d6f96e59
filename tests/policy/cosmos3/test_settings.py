import pytest

from evenstep_policy.cosmos3.canvas import choose_canvas
from evenstep_policy.cosmos3.settings import resolve_settings
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.settings import Sampling


@pytest.mark.parametrize(("family", "caption", "interval"), [("edge", "json", (960, 1001)), ("nano", "plain", None)])
def test_family_defaults(family, caption, interval):
    settings = resolve_settings(family, {}, {})
    assert (settings.prompt_format, settings.guidance_interval) == (caption, interval)


def test_flags_beat_the_checkpoint_which_beats_the_family():
    stored = {"prompt_format": "plain", "num_steps": 8, "guidance_interval": [1, 2], "not_ours": 1}
    settings = resolve_settings("edge", stored, {"num_steps": 2, "guidance_interval": None})
    assert (settings.prompt_format, settings.num_steps, settings.guidance_interval) == ("plain", 2, None)


@pytest.mark.parametrize(
    ("name", "given", "canonical"),
    [
        ("action_space", "jointpos", "joint_pos"),
        ("action_space", "abs_ik", "midtrain"),
        ("resolution", 480, "480"),
        ("num_steps", 4.0, 4),
        ("conditioning_fps", 15, 15.0),
        ("guidance_interval", [1, 2], (1.0, 2.0)),
    ],
)
def test_other_spellings_give_the_same_settings(name, given, canonical):
    assert repr(getattr(resolve_settings("edge", {}, {name: given}), name)) == repr(canonical)


@pytest.mark.parametrize(
    ("name", "value", "need"),
    [
        ("num_steps", 0, "from 1 to 100"),
        ("num_steps", True, "whole number"),
        ("num_steps", "4", "whole number"),
        ("shift", float("nan"), "number"),
        ("guidance", float("inf"), "from 0 to 100"),
        ("conditioning_fps", 14.5, "whole number"),
        ("action_chunk_size", 30, "multiple of 4"),
        ("history_length", 0, "use_state"),
        ("use_state", "false", "true or false"),
        ("prompt_format", "xml", "json, plain"),
        ("domain_name", ["droid"], "droid_lerobot"),
        ("action_space", "joint_vel", "joint_pos"),
        ("guidance_interval", [960], "two timesteps"),
        ("guidance_interval", [1001, 960], "lower timestep first"),
    ],
)
def test_a_bad_setting_is_named_with_its_origin(name, value, need):
    with pytest.raises(SettingsError, match=f"^{name}: got .*need .*{need}"):
        resolve_settings("edge", {}, {name: value})
    with pytest.raises(SettingsError, match=rf"^{name} \(from checkpoint.json\): got"):
        resolve_settings("edge", {name: value}, {})


def test_a_flag_replaces_a_bad_stored_value():
    assert resolve_settings("edge", {"conditioning_fps": 29.97}, {"conditioning_fps": 30}).conditioning_fps == 30


def test_an_unknown_setting_lists_the_known_ones():
    with pytest.raises(SettingsError, match="unknown setting 'steps'.*num_steps"):
        resolve_settings("edge", {}, {"steps": 2})


@pytest.mark.parametrize(("name", "value"), [("num_steps", 0), ("num_steps", 101), ("shift", 0), ("guidance", -1)])
def test_bad_sampling_in_a_request_is_named(name, value):
    with pytest.raises(InvalidInput, match=f"^{name}: got {value}"):
        Sampling(**{name: value})


@pytest.mark.parametrize(
    ("resolution", "image", "canvas", "content"),
    [
        ("480", (540, 640), (544, 736), (540, 640)),
        ("480", (720, 1280), (480, 832), (468, 832)),
        ("256", (540, 640), (256, 320), (256, 303)),
        ("720", (96, 96), (960, 960), (96, 96)),
        ("128x96", (540, 640), (96, 128), (96, 114)),
    ],
)
def test_the_canvas(resolution, image, canvas, content):
    chosen = choose_canvas(resolution, *image)
    assert ((chosen.height, chosen.width), (chosen.content_height, chosen.content_width)) == (canvas, content)


@pytest.mark.parametrize("resolution", ["1080", "", "100x96", "0x96", "4096x4096"])
def test_an_unknown_resolution_lists_the_tiers(resolution):
    with pytest.raises(SettingsError, match="resolution: .*256, 480, 704, 720"):
        choose_canvas(resolution, 540, 640)
