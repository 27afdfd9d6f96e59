"""From a folder of observations to stored FP8 scales."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from evenstep_engines.backends import cuda, get_backend
from evenstep_engines.cosmos3.calibration import find_scales
from evenstep_engines.errors import CacheError
from evenstep_engines.family import Calibration
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.model.quantised import layer_paths
from evenstep_policy.errors import SettingsError
from evenstep_policy.model import fp8
from evenstep_policy.model.layers import Linear
from evenstep_service.storage.observations import read_calibration
from tests.support.cases import CONFORMANCE, TINY_EDGE, TINY_NANO, case

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128, "num_steps": 2}
STORED = case("edge-small").stored_observation


def write(path, encoding="utf-8", **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(CONFORMANCE / "images/scene.png", path.parent)
    path.write_text(json.dumps(STORED | changes), encoding=encoding)


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "robot/a.json")
    write(tmp_path / "robot/day 2/b.JSON", "utf-16", prompt="Open the drawer.")
    return tmp_path / "robot"


@pytest.fixture
def calibrate(tmp_path):
    def run(observations, path=TINY_EDGE, settings=SMALL, **options):
        """(the scales, how many pieces of work went to the device)"""
        checkpoint, pieces = open_checkpoint(path), []
        chosen = EngineOptions(**{"backend": "onnxruntime", "precision": "fp8", "cache_dir": tmp_path / "c"} | options)

        def on_device(work):
            pieces.append(work)
            return work()

        settings, backend = checkpoint.resolve_settings(settings), get_backend(chosen.backend)
        scales = find_scales(checkpoint, settings, chosen, backend, Calibration(observations, Observer(), on_device))
        return scales, len(pieces)

    return run


def test_a_folder_is_read_with_its_subfolders_and_without_litter(folder):
    for litter in ("._a.json", ".cache/c.json", "__MACOSX/a.json", "notes.txt"):
        (folder / litter).parent.mkdir(exist_ok=True)
        (folder / litter).write_bytes(b"\x00\x05\x16\x07")
    (folder / "day 2/loop").symlink_to(folder)
    first, second = read_calibration(folder)
    assert (first.prompt, second.prompt) == (STORED["prompt"], "Open the drawer.")
    assert np.array_equal(second.image, case("edge-small").typed_observation.image)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"prompt": None}, "prompt: missing"),
        ({"observation/image": "gone.png"}, "observation/image: cannot read"),
        ({"version": 9}, "got version 9"),
        ({"observation/joint_position": [0, 0, 0]}, "observation/joint_position: "),  # only the policy can tell
    ],
)
def test_a_bad_observation_is_named(folder, calibrate, changes, problem):
    write(folder / "0.json", **changes)
    with pytest.raises(SettingsError, match=rf"^calibration: \S+robot/0\.json: {problem}"):
        calibrate(read_calibration(folder))


@pytest.mark.slow
def test_missing_or_pointless_calibration_is_refused(tmp_path, calibrate):
    with pytest.raises(SettingsError, match=r"holds no \.json file"):
        read_calibration(tmp_path)
    with pytest.raises(SettingsError, match=r"cannot list \S+gone: No such file"):
        read_calibration(tmp_path / "gone")
    with pytest.raises(SettingsError, match="fp8 needs --calibration"):
        calibrate([])
    with pytest.raises(SettingsError, match="only fp8 uses it"):
        EngineOptions(precision="bf16", calibration=tmp_path)


@pytest.mark.slow
def test_an_older_gpu_is_refused_before_any_work(folder, calibrate, monkeypatch):
    monkeypatch.setattr(cuda, "compute_capability", lambda: (8, 0))
    monkeypatch.setattr(cuda, "gpu_name", lambda: "A100 (SM80)")
    with pytest.raises(SettingsError, match=r"needs SM89 or later, and this GPU is A100"):
        calibrate(read_calibration(folder), backend="torch")


@pytest.mark.slow
def test_each_scale_leaves_headroom_over_the_largest_input_of_any_step(folder, calibrate):
    seen = {}

    def note(module, inputs):
        if isinstance(module, Linear) and inputs[0].dim() == 3 and inputs[0].shape[1] != 256:  # not a chunk of text
            seen[module] = max(seen.get(module, 0.0), float(inputs[0].abs().max()))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        scales, _ = calibrate(read_calibration(folder))
    largest = [value for module, value in seen.items() if module.bias is None]
    assert list(scales) == layer_paths(3)
    for scale, value in zip(scales.values(), largest, strict=True):
        assert 2 <= scale * fp8.LARGEST / value < 4


@pytest.mark.slow
def test_a_second_start_calibrates_only_if_something_changed(folder, calibrate):
    first, second = read_calibration(folder)
    with pytest.raises(CacheError, match="--no-build forbids"):
        calibrate([first, second], build=False)
    scales, pieces = calibrate([first, second])
    assert pieces >= 2 * (1 + SMALL["num_steps"])  # each step is handed over alone
    assert calibrate([replace(second, origin="renamed.json"), first], build=False) == (scales, 0)

    retouched = first.image.copy()
    retouched[0, 0, 0] ^= 1
    for changed in (
        {"observations": [replace(first, image=retouched), second]},
        {"observations": [first]},
        {"observations": [first, second], "settings": SMALL | {"num_steps": 3}},
        {"observations": [first, second], "path": TINY_NANO},
    ):
        with pytest.raises(CacheError):
            calibrate(**changed, build=False)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda text: text[:40], lambda text: text.replace(": 0.0", ": 0.1", 1)])
def test_a_damaged_calibration_is_done_again_with_the_same_result(folder, calibrate, tmp_path, damage):
    observations = read_calibration(folder)[:1]
    scales, pieces = calibrate(observations)
    (stored,) = (tmp_path / "c/calibrations").glob("*.json")
    stored.write_text(damage(stored.read_text()))
    assert calibrate(observations) == (scales, pieces)


@pytest.mark.slow
def test_an_unwritable_cache_only_costs_time(folder, calibrate, caplog):
    scales, _ = calibrate(read_calibration(folder)[:1], cache_dir=folder / "a.json")
    assert len(scales) == 12
    assert "will calibrate again" in caplog.text
