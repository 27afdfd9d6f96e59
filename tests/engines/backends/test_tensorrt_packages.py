"""TensorRT's CUDA against torch's and the driver's, with dist-info folders named as NVIDIA's packages name them."""

import logging
import sys
from functools import cache, partial
from importlib.metadata import distributions

import pytest
import torch

from evenstep_engines.backends import cuda, tensorrt
from evenstep_engines.backends.tensorrt import BACKEND, bindings
from evenstep_engines.backends.tensorrt.bindings import find_bindings
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.candidates import candidate_backends
from evenstep_engines.startup.doctor import diagnose
from evenstep_engines.startup.policy import build_engines, load_policy
from evenstep_policy.errors import EvenstepError
from tests.support.cases import TINY_EDGE
from tests.support.fake_cuda import FakeCuda
from tests.support.requirements import import_tensorrt_rtx

tensorrt_rtx = import_tensorrt_rtx()

CU12 = "tensorrt_cu12 tensorrt_cu12_bindings tensorrt_cu12_libs"
CU13 = "tensorrt tensorrt_cu13 tensorrt_cu13_bindings tensorrt_cu13_libs"
RTX = "tensorrt_rtx_cu13 tensorrt_rtx_cu13_bindings tensorrt_rtx_cu13_libs"
VERSION = "11.4.0.106"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a stand-in GPU, and a site-packages that holds only the distributions in `names`."""
    site = tmp_path / "site-packages"

    def set_up(names, torch_cuda, driver, capability=(8, 9)):
        site.mkdir()
        for name in names.split():
            (folder := site / f"{name}-{VERSION}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Metadata-Version: 2.4\nName: {name}\nVersion: {VERSION}\n")
        (site / "tensorrt.py").write_text(f"__version__ = {VERSION!r}\nclass ILogger: ...\n")
        monkeypatch.setattr(bindings, "distributions", partial(distributions, path=[str(site)]))
        monkeypatch.syspath_prepend(site)
        monkeypatch.setitem(sys.modules, "tensorrt", None)
        if set(names.split()) - set(RTX.split()):
            del sys.modules["tensorrt"]
        monkeypatch.setitem(sys.modules, "tensorrt_rtx", tensorrt_rtx if RTX in names else None)
        monkeypatch.setattr(tensorrt, "find_bindings", cache(find_bindings.__wrapped__))
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(cuda, "driver_cuda", lambda: driver)
        FakeCuda(capability).install(monkeypatch)

    return set_up


@pytest.fixture
def doctor(monkeypatch):
    # The card's own description needs a real torch.cuda; tests/null_gpu has that.
    monkeypatch.setattr("evenstep_engines.startup.doctor._find_gpu", lambda found: None)
    return lambda: diagnose(None, None, {}, EngineOptions("tensorrt"))


@pytest.mark.parametrize(
    ("names", "torch_cuda", "driver", "module"),
    [
        (CU13, "13.0", (13, 0), "tensorrt"),
        (CU12, "12.6", (12, 2), "tensorrt"),  # minor versions are compatible
        (CU12, "12.9", (13, 1), "tensorrt"),
        (CU13, "13.0", None, "tensorrt"),
        ("tensorrt", "12.6", (12, 6), "tensorrt"),  # from a system package or an archive
        (RTX, "13.0", (13, 0), "tensorrt_rtx"),
        (f"{CU12} {RTX}", "12.6", (12, 6), "tensorrt"),
        (f"{CU12} {RTX}", "13.0", (13, 0), "tensorrt_rtx"),
    ],
)
def test_a_tensorrt_that_fits_is_used_and_listed(machine, doctor, names, torch_cuda, driver, module):
    machine(names, torch_cuda, driver)
    found = doctor()
    assert (found.backend, found.problems) == ("tensorrt", [])
    assert BACKEND.version().split()[0] == module
    assert {name for name, version in found.libraries.items() if version == VERSION} == set(names.split())


@pytest.mark.parametrize(
    ("names", "torch_cuda", "driver", "reason", "fix"),
    [
        (
            *(CU13, "12.6", (12, 4)),
            "tensorrt: it is built for CUDA 13, but torch is built for CUDA 12.6 and the driver runs CUDA 12.4 at most",
            f"pip uninstall -y {CU13} && pip install '.[tensorrt-cu12]'",
        ),
        (
            *(CU12, "13.0", (13, 0)),
            "tensorrt: it is built for CUDA 12, but torch is built for CUDA 13.0;",
            f"pip uninstall -y {CU12} && pip install '.[tensorrt]'",
        ),
        (
            *(CU13, "13.0", (12, 8)),
            "tensorrt: it is built for CUDA 13, but the driver runs CUDA 12.8 at most",
            "upgrade the NVIDIA driver to one for CUDA 13",
        ),
        (
            *(RTX, "12.6", (13, 0)),
            "tensorrt_rtx: it is built for CUDA 13, but torch is built for CUDA 12.6)",
            "pip install '.[tensorrt-cu12]'",
        ),
        (
            *(f"{CU12} tensorrt_cu13_libs", "12.6", (13, 0)),
            "have overwritten each other's files",
            f"pip uninstall -y {CU12} tensorrt_cu13_libs && pip install '.[tensorrt-cu12]'",
        ),
        ("", "12.6", (12, 6), "TensorRT is not usable", "pip install '.[tensorrt-cu12]'"),
        ("", "13.0", (13, 0), "TensorRT is not usable", "pip install '.[tensorrt]'"),
    ],
)
def test_doctor_says_why_not_and_names_the_right_extra(machine, doctor, names, torch_cuda, driver, reason, fix):
    machine(names, torch_cuda, driver)
    [problem] = doctor().problems
    assert reason in problem.problem and problem.problem.endswith(fix)
    assert (problem.severity, problem.fix) == ("error", fix)
    assert sys.modules.get("tensorrt") is None, "it loaded the wrong CUDA's libraries"


def test_auto_skips_it_and_logs_why(machine, caplog):
    machine(CU13, "12.6", (12, 6))
    with caplog.at_level(logging.INFO):
        assert {backend.name for backend in candidate_backends(EngineOptions())} == {"torch"}
    assert "not tensorrt, because TensorRT is not usable (tensorrt: it is built for CUDA 13, but" in caplog.text


@pytest.mark.parametrize("start", [load_policy, build_engines])
def test_asking_for_it_is_refused_before_any_export_and_no_failure_is_remembered(machine, tmp_path, start):
    machine(CU13, "12.6", (12, 6))
    with pytest.raises(EvenstepError, match="it is built for CUDA 13, but torch"):
        start(TINY_EDGE, {}, EngineOptions("tensorrt", cache_dir=tmp_path / "cache", offload_text=False))
    assert not list(tmp_path.glob("cache/*/*tensorrt*"))


def test_with_no_gpu_any_cuda_can_build(machine):
    machine(RTX, "12.6", (12, 6), capability=None)
    assert BACKEND.version().startswith("tensorrt_rtx")
