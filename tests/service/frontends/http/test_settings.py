"""What decides an answer on the HTTP port, and what is refused for want of it."""

import json
from dataclasses import replace

import numpy as np
import pytest

from evenstep_engines.cosmos3.geometries import PolicyGeometries
from evenstep_engines.observer import Observer, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.settings import resolve_settings
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_service.config.options import HttpOptions, RequestGeometry
from evenstep_service.frontends.http.codec import batch_items, read_item
from evenstep_service.runtime.http_policies import MAX_GEOMETRIES, HttpPolicies, HttpSettings, RequestWithGeometry
from evenstep_service.runtime.models import ServedPolicy
from tests.support.cases import CONFORMANCE
from tests.support.http_cases import encoded

JSON = {"prompt_format": "json"}
RAW = JSON | {"raw_action_dim": 10, "action_normalization": "none"}


@pytest.fixture(scope="module")
def nano():
    return open_checkpoint(CONFORMANCE / "checkpoints" / "tiny-nano")


@pytest.fixture
def statistics(tmp_path):
    (path := tmp_path / "statistics.json").write_text(json.dumps({"min": [0] * 3, "max": [2] * 3}))
    return {"action_stats_path": path}


def test_nvidias_defaults_hold_on_this_port_alone(nano):
    http = HttpSettings(nano, RAW)
    ours = http.of(RequestGeometry(256, 512, "libero"))
    assert (ours.num_steps, ours.guidance, ours.action_chunk_size, ours.conditioning_fps) == (30, 1, 16, 20)
    assert http.main == resolve_settings("nano", {}, JSON)


def test_the_checkpoint_may_settle_caption_normalisation_and_state(nano, statistics):
    stored = JSON | {"action_normalization": "minmax", "use_state": True}
    http = HttpSettings(replace(nano, stored_settings=stored), statistics)
    assert (http.common.robot.width, http.common.robot.action_normalization.method) == (3, "minmax")
    with pytest.raises(InvalidInput, match="state: missing"):
        http.checked(RequestGeometry(256, 512, "libero"))


def test_nothing_is_guessed(nano, statistics):
    for flags, named in (
        ({}, "pass --prompt-format json"),
        (JSON, "--action-normalization: nothing says"),
        (JSON | {"action_normalization": "none"}, "--raw-action-dim: nothing says"),
        (JSON | statistics, "--action-normalization: nothing says"),
        (JSON | {"action_normalization": "minmax"}, "--action-stats-path: missing"),
        (JSON | statistics | {"action_normalization": "none"}, "--action-stats-path: the normalisation is none"),
        (JSON | statistics | {"action_normalization": "minmax", "raw_action_dim": 4}, "min has 3 values"),
    ):
        with pytest.raises(SettingsError, match=named):
            HttpSettings(nano, flags)


@pytest.mark.parametrize("robot", [{}, {"robot": "droid"}])
def test_droid_refuses_statistics(statistics, robot):
    with pytest.raises(SettingsError, match="--action-stats-path does not apply to DROID"):
        resolve_settings("nano", {}, statistics | robot)


@pytest.mark.parametrize("sizes", ["512", "512x256+video", "1360x768", "2000x1000"])
def test_sizes_that_cannot_be_served(nano, sizes):
    with pytest.raises(SettingsError, match="--http-sizes"):
        HttpSettings(nano, RAW).planned(HttpOptions(0, sizes))


def test_only_recent_geometries_are_kept(nano, tmp_path):
    options = EngineOptions("torch", cache_dir=tmp_path)
    main = load_policy(nano, JSON, options, warm=False)
    policies = HttpPolicies(HttpSettings(nano, RAW), PolicyGeometries(main, options, [], Observer(), run_here))
    geometries = [RequestGeometry(32, 32 + index, "libero") for index in range(MAX_GEOMETRIES + 1)]

    def find(geometry):
        return policies.policy_for(RequestWithGeometry("", geometry=geometry), ServedPolicy(main, None, None))

    made = [find(geometry).result() for geometry in geometries]
    assert len({policy.loaded.fingerprint for policy in made}) == len(geometries)
    assert find(geometries[-1]) is made[-1] and find(geometries[0]).result() is not made[0]


def test_a_batchs_options_are_for_the_items_that_state_none():
    item = {"image": encoded(np.zeros((32, 64, 3), np.uint8)), "prompt": "lift", "domain_name": "av", "image_size": 32}
    items = batch_items({"items": [item | {"seed": 0, "guidance": 2}, item], "seed": 5, "num_steps": 3})
    requests = [read_item(each) for each in items]
    assert [(each.seed, each.num_steps, each.guidance) for each in requests] == [(0, 3, 2), (5, 3, None)]
