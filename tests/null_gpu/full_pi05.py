"""π0.5 at full size on the null GPU, with weights that take no host memory."""

from unittest import mock

from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup import launch
from evenstep_engines.startup.policy import load_policy
from scripts.gpu_parts import pi05
from tests.null_gpu.memory_table import BlankWeights


def load(folder, layers=None, observer=None):
    """With the default plan, and without the gate, which would compare zeros with zeros."""
    checkpoint = pi05.synthetic(pi05.sized(layers), BlankWeights)
    with mock.patch.object(launch, "judge", lambda *_, **__: {}):
        return load_policy(checkpoint, pi05.SETTINGS, EngineOptions("torch", cache_dir=folder), observer or Observer())
