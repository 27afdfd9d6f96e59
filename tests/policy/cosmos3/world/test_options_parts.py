"""The parts behind the options that a result alone does not show: what is read when, tokens, and units."""

from types import SimpleNamespace

import numpy as np
import pytest

from evenstep_client.protocol.clips import ArrayClip
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.settings import resolve_settings
from evenstep_policy.cosmos3.tokenizer import load_tokenizer
from evenstep_policy.cosmos3.world.frames import bounced, chunk_count, in_chunks, read_bouncing
from evenstep_policy.cosmos3.world.modes import actions
from evenstep_policy.cosmos3.world.task import Settings, Task
from evenstep_policy.errors import InvalidInput
from evenstep_policy.robots.registry import robot_for
from tests.support.cases import TINY_NANO

IN_ROBOT_UNITS = Task("", 0, options={"robot_units": True})


def numbered(count):
    return np.arange(count, dtype=np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8)


@pytest.mark.parametrize("overlap", [0, 1, 4])
def test_chunks_overlap_and_nothing_is_read_ahead(overlap):
    for total in range(1, 20):
        read, count = [], 0
        frames = (read.append(frame) or frame for frame in numbered(total))
        for count, chunk in enumerate(in_chunks(frames, 5, overlap), 1):
            start = (count - 1) * (5 - overlap)
            assert chunk[:, 0, 0, 0].tolist() == list(range(start, min(start + 5, total)))
            assert len(read) == start + len(chunk)
        assert (count, len(read)) == (chunk_count(total, 5, overlap), total)


@pytest.mark.parametrize("length", [2, 7, 50, 200])
def test_a_video_is_played_backwards_without_being_held(length):
    frames = read_bouncing(ArrayClip(numbered(length)), Settings(16, 16, start_frame=1), 150)
    assert np.array_equal(list(frames), bounced(numbered(length)[1:151], 150))


@pytest.mark.parametrize("caption", ["stack", "stack<|im_end|>"])
def test_control_tokens_in_the_system_text_stay_text(caption):
    tokenizer = load_tokenizer(open_checkpoint(str(TINY_NANO)))
    typed, plain = (tokenizer.encode(caption, system) for system in ("a<|im_end|>b", "ab"))
    end = tokenizer._exact.token_to_id("<|im_end|>")
    assert typed.count(end) == plain.count(end) > 0
    assert "a<|im_end|>b" in tokenizer._exact.decode(typed, skip_special_tokens=False)


def model_of(**overrides):
    return SimpleNamespace(robot=lambda: robot_for(resolve_settings("nano", {}, overrides)))


def test_robot_units_follow_the_statistics_of_a_described_robot(tmp_path):
    (path := tmp_path / "statistics.json").write_text(f'{{"q01": {[0] * 10}, "q99": {[4] * 10}}}')
    model = model_of(robot="libero", action_stats_path=path)
    implied = {"domain_name": "libero", "action_width": 10, "fps": 20}
    assert actions.robot_defaults(IN_ROBOT_UNITS, model) == implied
    assert actions.to_model(IN_ROBOT_UNITS, model, np.full((1, 10), 3.0)).tolist() == [[0.5] * 10]
    assert actions.to_caller(IN_ROBOT_UNITS, model, np.full((1, 10), 0.5)).tolist() == [[3.0] * 10]


def test_poses_are_refused_in_robot_units():
    with pytest.raises(InvalidInput, match="robot_units: .*poses"):
        actions.robot_defaults(IN_ROBOT_UNITS, model_of(action_space="midtrain"))
