"""A small policy on the torch backend, for the tests and for the processes that they start."""

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from tests.support.cases import case

EXAMPLE = case("edge-small")


def load(folder):
    options = EngineOptions("torch", cache_dir=folder, max_rows=2, prompt_buckets=(32,), kernels="masked")
    return load_policy(EXAMPLE.checkpoint, EXAMPLE.settings, options)
