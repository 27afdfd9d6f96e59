"""Our dataset reader against LeRobot's own, which runs in its environment. `make test-integrations` runs this."""

import subprocess
from contextlib import closing

import numpy as np

from evenstep_policy.cosmos3.settings import resolve_settings
from evenstep_service.storage.datasets.features import Robot
from evenstep_service.storage.datasets.lerobot import Dataset
from evenstep_service.storage.datasets.moments import FrameIndices, Moments
from tests.support.cases import ROOT
from tests.support.datasets import REACH
from tests.support.server import environment

READ = """
import sys
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

ahead = {"action": [row / 15 for row in range(32)]}
dataset = LeRobotDataset("local/reach", root=sys.argv[1], delta_timestamps=ahead, video_backend="pyav")
frames = [dataset[index] for index in range(len(dataset))]
np.savez(sys.argv[2], **{key: np.stack([np.asarray(frame[key]) for frame in frames]) for key in frames[0]})
"""


def test_every_frame_and_row_is_lerobots(tmp_path):
    command = [ROOT / ".venv-lerobot/bin/python", "-c", READ, REACH, tmp_path / "frames.npz"]
    subprocess.run(command, env=environment({"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}), check=True)
    theirs = dict(np.load(tmp_path / "frames.npz"))
    with closing(Dataset(str(REACH))) as dataset:
        moments = Moments(dataset, Robot.of(resolve_settings("edge", {}, {})), None)
        assert len(FrameIndices(dataset.episodes)) == len(theirs["task"]) == 80
        for stride in (1, 7):  # decoding in order, and seeking
            for ours in moments.read(FrameIndices(dataset.episodes, stride)):
                index, seen = 40 * ours.place.episode.number + ours.place.frame, ours.observation
                assert seen.prompt == theirs["task"][index]
                assert np.array_equal(seen.state["state"][0], theirs["observation.state"][index])
                assert np.array_equal(ours.actions, theirs["action"][index][~theirs["action_is_pad"][index]])
                for name, key in moments.features.cameras.items():
                    assert np.array_equal(seen.images[name], (theirs[key][index].transpose(1, 2, 0) * 255).round())
