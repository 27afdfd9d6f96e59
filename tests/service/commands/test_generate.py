"""Media files as users have them, and `evenstep generate`."""

import json
import shutil
import wave
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from evenstep_client import Generation
from evenstep_client.protocol.clips import FileClip
from evenstep_client.protocol.generation import Delivery, joined
from evenstep_client.protocol.messages import InputError
from evenstep_engines.cosmos3.world.video_codecs import DiffusersCodecs
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.errors import CheckpointError, EvenstepError
from evenstep_service.commands import app
from tests.support.cases import TINY_EDGE, TINY_NANO
from tests.support.server import QUICK_TORCH, Server, environment, run_evenstep
from tests.support.world import clip, encoded

SMALL = ["--size", "80x48", "--num-steps", 1, "--seed", 4]


def frames_of(data, max_frames=100):
    return np.stack(list(FileClip("video", data, max_frames)))


@pytest.fixture
def generate(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", environment({"EVENSTEP_CACHE_DIR": str(tmp_path)}))
    return lambda *words: typer.main.get_command(app).main(["generate", *map(str, words)], standalone_mode=False)


@pytest.mark.parametrize(("container", "codec", "pixels"), [("mov", "png", "rgb24"), ("matroska", "ffv1", "bgr0")])
def test_a_lossless_file_gives_its_frames(container, codec, pixels):
    data = encoded(clip(), container, codec, pixels)
    assert np.array_equal(frames_of(data), clip()) and FileClip("video", data, 9).fps == 15


def test_a_phones_upright_video_is_read_upright():
    lying = np.rot90(clip(), 1, (1, 2))  # as its sensor saw it, with a note to turn it clockwise
    assert np.array_equal(frames_of(encoded(lying, rotation=-90)), clip())


def test_a_tag_that_is_not_utf8_does_not_matter():
    assert np.array_equal(frames_of(encoded(clip()).replace(b"VideoHandler", b"Vid\xe9oHandler")), clip())


def test_a_cut_off_matroska_file_is_refused_rather_than_shortened():
    data = encoded(clip(20), "matroska", "ffv1", "bgr0")
    with pytest.raises(InputError, match="cut-off"):
        frames_of(data[: len(data) // 2])


def test_reading_stops_at_the_limit():
    with pytest.raises(InputError, match="more than 8 frames"):
        frames_of(encoded(clip()), 8)


def test_a_list_of_other_files_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mov").write_bytes(encoded(clip()))
    with pytest.raises(InputError, match="do not decode"):
        frames_of(b"ffconcat version 1.0\nfile private.mov\n")


MP4 = encoded(clip(), "mp4", "libx264", "yuv420p")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(MP4)), st.binary(max_size=8), st.booleans())
def test_a_damaged_file_decodes_or_is_refused_cleanly(place, garbage, cut):
    try:
        assert frames_of(MP4[:place] + garbage + MP4[place + len(garbage) :] * (not cut)).shape[3] == 3
    except InputError as error:
        assert error.field == "video"


def test_saved_files_hold_the_result(tmp_path):
    tone = np.float32([[0.5], [0.25]]) * np.sin(np.arange(18000, dtype=np.float32) / 20)
    result = Generation("video_with_sound", 1, 24.0, 1, "", clip(), tone, 48000)
    for name in ("a.MP4", "a.wav"):
        result.save(tmp_path / name)
    assert np.abs(frames_of((tmp_path / "a.MP4").read_bytes()).astype(int) - clip()).mean() < 6
    with av.open(tmp_path / "a.MP4") as file:
        assert (file.streams.video[0].average_rate, file.streams.audio[0].rate) == (24, 48000)
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert np.abs(np.frombuffer(file.readframes(10**6), "<i2").reshape(-1, 2).T / 2**15 - tone).max() < 1e-4
    for name, cause in (
        ("a.jpg", "one frame"),
        ("a.png", "one frame"),
        ("a.json", "no actions"),
        ("a.avi", "ends in one of"),
    ):
        with pytest.raises(ValueError, match=cause):
            result.save(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.MP4", "a.wav"]


def test_each_output_gets_a_file_and_a_jpeg_holds_its_image(tmp_path):
    joined(Generation("text_to_image", 1, 24.0, 1, "", clip(1, 40 * at), index=at) for at in range(2)).save(
        tmp_path / "a.jpg"
    )
    for at, name in enumerate(("a.jpg", "a-1.jpg")):
        with Image.open(tmp_path / name) as image:
            assert image.format == "JPEG" and np.abs(np.array(image, int) - clip(1, 40 * at)).mean() < 6


def test_an_output_that_is_a_folder_is_refused_before_the_work(tmp_path):
    (tmp_path / "a.mp4").mkdir()
    with pytest.raises(IsADirectoryError, match="a.mp4"), Delivery({"output": tmp_path / "a.mp4"}):
        pass


def test_files_written_in_segments_equal_those_written_at_once(tmp_path):
    tone = np.float32([[0.5], [0.25]]) * np.sin(np.arange(18000, dtype=np.float32) / 20)
    empty, latents = Generation("video_with_sound", 1, 24.0, 1, "", sample_rate=48000), np.ones((2, 3, 1, 1)).cumsum(1)
    segments = [
        replace(empty, latents=latents[:, :1], actions=np.eye(2)),
        replace(empty, sound=tone[:, :7000]),
        replace(empty, video=clip()[:1]),
        replace(empty, video=clip()[1:], sound=tone[:, 7000:], latents=latents[:, 1:], actions=np.ones((1, 2))),
    ]
    paths = [tmp_path / f"a{suffix}" for suffix in (".mp4", ".wav", ".json", ".npy")]
    with Delivery({"output": paths}) as delivery:
        for segment in segments:
            delivery.take(segment)
        assert not list(tmp_path.iterdir())
        kept = delivery.finish()
    assert kept.video is None and kept.actions.shape == (3, 2)
    for path in paths:
        joined(segments).save(whole := path.with_stem("whole"))
        read = (lambda data: frames_of(data).tobytes()) if path.suffix == ".mp4" else bytes
        assert read(path.read_bytes()) == read(whole.read_bytes())
    with av.open(paths[0]) as file:
        assert sum(each.samples for each in file.decode(audio=0)) >= 18000


def test_the_same_frames_always_give_the_same_mp4(tmp_path):
    """x264's defaults fail this on a processor with AVX-512."""
    result, files = Generation("text_to_video", 1, 24.0, 1, "", video=clip()), set()
    for _ in range(12):
        result.save(tmp_path / "a.mp4")
        files.add((tmp_path / "a.mp4").read_bytes())
    assert len(files) == 1


@pytest.mark.slow
def test_the_command_gives_the_same_clip_alone_and_through_a_server(tmp_path, generate):
    flags = ["--prompt", "a red cube", "--frames", 9, "--size", "96x64", "--num-steps", 3, "--seed", 4]
    done = run_evenstep("generate", "--checkpoint", TINY_EDGE, *flags, "--output", "clip.mp4", "--output", "alone.npy")
    assert done.stdout.startswith("wrote clip.mp4: text_to_video, seed 4\n") and "denoising: 6 of 6" in done.stderr
    assert frames_of((tmp_path / "clip.mp4").read_bytes()).shape == (9, 64, 96, 3)
    world = ["--world-model", "--guardrail", "none", "--resolution", "32x32"]
    with Server("--checkpoint", TINY_EDGE, *QUICK_TORCH, *world) as server:
        generate("--server", server.grpc_address, *flags, "--output", "served.npy")
    np.testing.assert_allclose(np.load("served.npy"), np.load("alone.npy"), atol=1e-4)


@pytest.mark.slow
def test_the_command_reads_and_writes_each_kind_of_file(tmp_path, generate, sound_checkpoint):
    here, robot = (
        ["--checkpoint", sound_checkpoint],
        ["--domain-name", "pusht", "--resolution", "80x48", "--num-steps", 1],
    )
    generate(*here, *SMALL, "--output", "first.png")
    generate(*here, *SMALL, "--image", "first.png", "--frames", 5, "--output", "clip.mp4", "--output", "sound.wav")
    generate(*here, *SMALL, "--video", "clip.mp4", "--control", "edge", "--frames", 5, "--output", "restyled.mp4")
    generate(*here, *robot, "--inverse-dynamics", "--video", "clip.mp4", "--action-width", 2, "--output", "plan.json")
    generate(*here, *robot, "--actions", "plan.json", "--image", "first.png", "--output", "future.mp4")
    generate(*here, *SMALL, "--control", "depth=first.png", "--output", "still.jpg")
    generate(*here, *robot, "--predict-actions", "--image", "clip.mp4", "--start-frame", 2, "--output", "next.json")
    assert Image.open("still.jpg").size == (80, 48)
    assert np.shape(json.loads((tmp_path / "next.json").read_text())) == (16, 2)
    assert Image.open("first.png").size == (80, 48) and np.shape(json.loads((tmp_path / "plan.json").read_text())) == (
        4,
        2,
    )
    assert {frames_of((tmp_path / name).read_bytes()).shape for name in ("restyled.mp4", "future.mp4")} == {
        (5, 48, 80, 3)
    }
    with wave.open("sound.wav") as file:
        assert file.getnframes() >= 48000 * 5 / 24


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--output a.avi", "ends in .png or .mp4"),
        ("--output nowhere/a.mp4", "cannot write nowhere/a.mp4"),
        ("--output a.png --frames 9", "a PNG holds one frame"),
        ("--output a.mp4 --size 96", "need WIDTHxHEIGHT"),
        ("--output a.mp4 --history-length 2", "--history-length has no meaning"),
        ("--output a.mp4 --server 127.0.0.1:1 --guardrail cosmos", "are the server's"),
        (
            "--output a.json --inverse-dynamics --video a.mp4 --action-width 2 --domain-name pusht "
            "--max-frames 5 --action-chunk-size 4",
            "got 9 frames",
        ),
        ("--output a.wav", "has no sound weights"),
    ],
)
def test_the_command_refuses_before_it_works(generate, tmp_path, words, cause):
    (tmp_path / "a.mp4").write_bytes(MP4)
    with pytest.raises(EvenstepError, match=cause):
        generate("--checkpoint", TINY_NANO, *words.split())


def test_a_vae_without_its_decoder_is_refused_rather_than_left_random(tmp_path):
    path = shutil.copytree(TINY_EDGE, tmp_path / "copy") / "vae/diffusion_pytorch_model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items() if not name.startswith("decoder.")}, path)
    with pytest.raises(CheckpointError, match=r"vae lacks \d+ of its tensors, starting with decoder"):
        DiffusersCodecs(open_checkpoint(tmp_path / "copy"), torch.device("cpu"), torch.float32).load_vae()
