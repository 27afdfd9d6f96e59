import os
import signal
from pathlib import Path

import pytest

from tests.support.requirements import import_tensorrt_rtx

TESTS = Path(__file__).parent
SLOW_FIXTURES = {"server", "tensorrt_rtx"}  # a test that starts a process in another way is marked by hand

# The first file also builds the engines that many others then find in the shared cache.
LONGEST_FILES = (
    "policy/test_conformance.py",
    "service/cluster/test_on_ray.py",
    "engines/backends/test_tensorrt_build.py",
    "test_install.py",
)


@pytest.fixture(scope="session")
def engine_cache(tmp_path_factory):
    """One cache for the whole run, its parallel workers included. EVENSTEP_TEST_CACHE keeps it between runs."""
    base = tmp_path_factory.getbasetemp()
    default = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "engine-cache"
    return Path(os.environ.get("EVENSTEP_TEST_CACHE", default))


@pytest.fixture(scope="session")
def tensorrt_rtx():
    return import_tensorrt_rtx()


def pytest_configure():
    """Under nohup or in the background, servers would inherit ignored signals. They do not inherit a handler."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def sound_checkpoint(tmp_path_factory):
    """tiny-nano with sound, so it has every mode."""
    from tests.support.world import write_sound_checkpoint  # imports torch, which the clients' environments lack

    return write_sound_checkpoint(tmp_path_factory.mktemp("checkpoints") / "sound")


@pytest.fixture(scope="session")
def distilled_checkpoint(tmp_path_factory):
    from tests.support.world import write_distilled_checkpoint

    return write_distilled_checkpoint(tmp_path_factory.mktemp("checkpoints") / "distilled")


@pytest.fixture(scope="session", autouse=True)
def no_server_in_the_fast_tests(pytestconfig):
    """Fails a test that starts a server under `make test-fast`, so that a missing marker is noticed."""
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.option.markexpr == "not slow":
            patch.setattr("tests.support.server.Server.__enter__", lambda _: pytest.fail("mark this test as slow"))
        yield


@pytest.hookimpl(tryfirst=True)  # before -m chooses by marker
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        builds_engines = any(isinstance(value, str) and value == "onnxruntime" for value in parameters)
        is_marked = item.get_closest_marker("system") or item.get_closest_marker("gpu")
        if is_marked or builds_engines or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Workers take whole files in this order. The quick ones come last, and keep both busy to the end.
        slow_files = {item.path for item in items if item.get_closest_marker("slow")}
        ranks = {TESTS / name: rank for rank, name in enumerate(LONGEST_FILES)}
        items.sort(key=lambda item: (ranks.get(item.path, len(ranks)), item.path not in slow_files))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
