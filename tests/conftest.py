import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def engine_cache(tmp_path_factory):
    """One cache for the whole run, its parallel workers included. EVENSTEP_TEST_CACHE keeps it between runs."""
    base = tmp_path_factory.getbasetemp()
    default = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "engine-cache"
    return Path(os.environ.get("EVENSTEP_TEST_CACHE", default))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
