"""`evenstep eval` on several checkpoints."""

import json
import weakref
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import stats

from evenstep_engines.observer import Observer
from evenstep_policy.errors import EvenstepError
from evenstep_service.evaluation.episodes import candidates, run, summary
from evenstep_service.evaluation.episodes.candidates import Refused, Running
from evenstep_service.evaluation.episodes.page import _by_step
from evenstep_service.evaluation.episodes.ranking import rank
from evenstep_service.evaluation.episodes.training_run import checkpoints_in, step_of
from evenstep_service.storage.datasets.features import Robot
from evenstep_service.storage.datasets.lerobot import Dataset
from evenstep_service.storage.datasets.moments import FrameIndices, Moments
from tests.service.evaluation.test_eval import ARM, DEMO, Page
from tests.support.commands import json_of, run_here
from tests.support.datasets import REACH, Episode, write_dataset
from tests.support.noisy import noisy_demo


@pytest.mark.slow
def test_noisier_copies_rank_lower_and_an_equal_one_ties(tmp_path, monkeypatch):
    saved, models, load = tmp_path / "<b>run/checkpoints", [], candidates.load_source
    for step, share in ((1000, 0.2), (2000, 0.1), (3000, 0), (4000, 0.05)):
        noisy_demo(saved / f"{step:06}/pretrained_model", share)
    (saved / "last").symlink_to("004000")
    (saved / "005000/pretrained_model").mkdir(parents=True)  # still being written

    def load_alone(*arguments, **more):
        assert not any(each() for each in models)
        loaded = load(*arguments, **more)
        models.extend(map(weakref.ref, (loaded.policy, loaded.graphs.engine)))
        return loaded

    monkeypatch.setattr(candidates, "load_source", load_alone)
    flags = ("--dataset", REACH, "--episodes", 0, "--episodes", 1, "--stride", 10, "--report", tmp_path / "r.html")
    result = json_of("eval", *DEMO, "--checkpoint", saved.parent, "--compare", saved, *flags)
    ranking = result["ranking"]
    assert [(each["step"], each["rank"]) for each in ranking] == [(None, 1), (3000, 1), (4000, 3), (2000, 4), (1000, 5)]
    assert ranking[1]["behind_best"] == [0, 0] and ranking[2]["behind_best"][0] > 0
    assert list(result["left_out"]) == [str(saved / "005000/pretrained_model")] and result["episodes"] == 2
    page = Page((tmp_path / "r.html").read_text())
    assert "<b>run" in page.text and "b" not in page.tags and "Only task success decides" in page.text


@dataclass
class Offset:
    """A policy that is off by `size` times the first value of the state."""

    name: str
    size: float | None  # None has diverged
    robot: Robot = ARM
    step, is_of_a_run, loads = None, True, 0

    @contextmanager
    def run(self, observer):
        self.loads += 1
        yield Running(self.name, self.predict)

    def predict(self, observations, seeds):
        if self.size is None:
            raise Refused("NaN", 0)
        return [np.full((self.robot.chunk, 3), self.size * each.state["state"][-1, 0]) for each in observations]


@pytest.fixture
def dataset(tmp_path):
    """Three episodes in which every action is 0, and the state is 1, 2 and 3."""
    images = {name: np.zeros((10, 4, 4, 3), np.uint8) for name in ARM.cameras}
    rows = [{"observation.state": np.full((10, 3), size), "action": np.zeros((10, 3))} for size in (1.0, 2.0, 3.0)]
    episodes = [Episode(task, each, images) for task, each in zip(("lift", "lift", "push"), rows, strict=True)]
    with closing(Dataset(str(write_dataset(tmp_path, episodes, videos=False)))) as opened:
        yield opened


def evaluated(dataset, policies, places, **more):
    return run.evaluate(policies, Moments(dataset, run.common_robot(policies), None), places, 0, Observer(), **more)


@pytest.mark.parametrize(("room", "loads"), [(2**30, 1), (1, 4)])
def test_each_frame_is_decoded_once_whatever_the_spool_holds(dataset, monkeypatch, room, loads):
    decoded, image = Counter(), dataset.image
    monkeypatch.setattr(run, "SPOOL_BYTES", room)
    monkeypatch.setattr(dataset, "image", lambda *at: decoded.update([(at[0].number, *at[1:])]) or image(*at))
    policies = [Offset("far", 2), Offset("diverged", None), Offset("near", 1, replace(ARM, chunk=6))]
    result = summary.as_json(evaluated(dataset, policies, FrameIndices(dataset.episodes)), None)
    assert list(decoded.values()) == [1] * 60 and [each.loads for each in policies] == [loads, 1, loads]
    assert [each["policy"] for each in result["ranking"]] == ["near", "far"] and "diverged" in result["left_out"]
    assert {each["task"]: each["errors"] for each in result["by_task"]} == {"lift": [1.5, 3], "push": [3, 6]}
    assert [each["errors"] for each in result["by_episode"]] == [[1, 2], [2, 4], [3, 6]]


def test_the_plotted_episode_has_no_gaps_and_changes_no_figure(dataset):
    places, policies = FrameIndices(dataset.episodes, most=3), [Offset("a", 1), Offset("b", 2)]
    whole = evaluated(dataset, policies, places, with_whole_episode=True)
    assert (whole.policies[1].trace.rows == 2).all() and (whole.score.trace.rows == 0).all()
    assert summary.as_json(whole, None) == summary.as_json(evaluated(dataset, policies, places), None)


def test_intervals_are_paired_and_count_episodes_not_frames():
    random = np.random.default_rng(0)
    first = random.uniform(1, 9, 10)
    second = first + random.normal(0.1, 0.02, 10)
    errors, episodes = np.repeat([second, first], 50, 1), np.repeat(range(10), 50)
    best, other = rank(errors, [1] * 500, episodes)
    assert (best.policy, best.rank, other.rank) == (1, 1, 2) and other.interval[0] < best.interval[1]
    assert other.behind_best == pytest.approx(tuple(stats.ttest_rel(second, first).confidence_interval()))
    assert [each.rank for each in rank(errors[:, :1], [1], [0])] == [1, 1]


@pytest.mark.parametrize("policies", [2, 10])
def test_equally_good_policies_seldom_fail_to_tie(policies):
    draws = np.random.default_rng(0).normal(5, 1, (300, policies, 12))
    assert np.mean([rank(errors, [1] * 12, range(12))[-1].rank > 1 for errors in draws]) < 0.08


def test_a_run_lists_each_policy_once(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))

    def listed(run):
        return [(str(each.relative_to(tmp_path / run)), step_of(each)) for each in checkpoints_in(tmp_path / run)]

    for folder in ("000900/pretrained_model", "001000/pretrained_model", "001000/pretrained_model_ema"):
        write(f"lerobot/checkpoints/{folder}/config.json", {})
    write("lerobot/checkpoints/last/training_state/training_step.json", {"step": 1000})  # a copy, not a link
    assert [step for _, step in listed("lerobot")] == [1000, 1000, 900]
    for step in (500, 1500):
        write(f"nvidia/checkpoints/iter_{step:09}/model/__0_0.distcp", {})
    write("nvidia/export/export_manifest.json", {})
    write("nvidia/export/checkpoint.json", {"checkpoint_path": "run/checkpoints/iter_000001500/model"})
    assert listed("nvidia") == [("export", 1500), ("checkpoints/iter_000000500", 500)]


@pytest.mark.parametrize("flag", ["--dataset", "--server", "--preset"])
def test_a_flag_that_cannot_count_twice_is_refused(flag):
    with pytest.raises(EvenstepError, match=f"{flag} is given twice"):
        run_here("eval", flag, "one", flag, "two")


def test_policies_of_one_step_share_a_label_in_the_plot():
    ranking = [
        {"step": step, "rank": rank, "mean_absolute_error": error, "interval": None}
        for rank, (step, error) in enumerate([(2000, 0.0100), (2000, 0.0101), (1000, 0.5)], 1)
    ]
    (axes,) = _by_step({"ranking": ranking}).axes
    assert [(each.get_text(), each.xy[0]) for each in axes.texts] == [("A, B", 2000), ("C", 1000)]
