"""Named geometries get engines like the policy's, and no prompt makes them compile."""

import pytest

from evenstep_engines.cosmos3.world.loading import load_world
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.runner import GraphRunner
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.errors import SettingsError
from evenstep_service.config.options import WorldOptions
from evenstep_service.runtime.world_jobs import planned_geometries
from tests.support.cases import TINY_EDGE, TINY_NANO, relative_error
from tests.support.server import run_evenstep
from tests.support.world import SIZE, clip
from tests.support.world_jobs import Recompiles, generate

OPTIONS = WorldOptions(
    "video:80x48x9 sound:80x48x9 dynamics:80x48x9", world_model=True, guardrail="none", unplanned_geometries=False
)
PLAN = {
    "image": clip()[0],
    "actions": [[0.5, 1]] * 8,
    "domain_name": "pusht",
    "action_chunk_size": 8,
    "resolution": "80x48",
}
JOBS = {
    "video": ("Generate", SIZE),
    "sound": ("Generate", SIZE | {"sound": True}),
    "dynamics": ("ForwardDynamics", PLAN),
}


@pytest.fixture(scope="module")
def worlds(sound_checkpoint, engine_cache):
    observer, checkpoint = Recompiles(), open_checkpoint(sound_checkpoint)
    options = [
        EngineOptions(backend, cache_dir=engine_cache, prompt_buckets=(256,)) for backend in ("onnxruntime", "torch")
    ]
    return *(load_world(checkpoint, each, planned_geometries(OPTIONS), None, observer) for each in options), observer


def latents(world, rpc, values):
    values = {"prompt": "", "seed": 1, "num_steps": 1, "guidance": 2} | values
    return generate(world, rpc=rpc, options=OPTIONS, **values).latents


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.system
def test_five_new_prompt_lengths_compile_nothing(worlds, name, monkeypatch):
    (built, eager, observer), (rpc, values), run, seen = worlds, JOBS[name], GraphRunner.run, {}

    def recording(graphs, shape, feed):  # what Dynamo and a CUDA graph would specialise on
        memory = tuple((key, each.shape, each.stride(), each.storage_offset()) for key, each in feed.items())
        seen.setdefault(shape, set()).add(memory)
        return run(graphs, shape, feed)

    monkeypatch.setattr(GraphRunner, "run", recording)
    for words in (1, 2, 7, 30, 400):
        asked = values | {"prompt": " ".join([name] + ["the"] * words)}
        assert relative_error(latents(built, rpc, asked), latents(eager, rpc, asked)) <= 1e-4
    assert observer.count == 0
    assert len(seen) == 4 and all(len(layouts) == 1 for layouts in seen.values())


@pytest.mark.system
@pytest.mark.usefixtures("tensorrt_rtx")
def test_tensorrt_builds_the_engines_of_a_checkpoint_that_is_no_policy(distilled_checkpoint, engine_cache):
    flags = [
        "--backend",
        "tensorrt",
        "--cache-dir",
        engine_cache,
        "--prompt-buckets",
        256,
        "--geometries",
        "image:80x48",
    ]
    done = run_evenstep("build", "--checkpoint", distilled_checkpoint, *flags)
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["denoise", "prefill"], done.stderr


@pytest.mark.parametrize(
    ("checkpoint", "cause"), [(TINY_EDGE, "Edge was not trained"), (TINY_NANO, "no sound weights")]
)
def test_a_geometry_that_the_checkpoint_cannot_do_is_refused(checkpoint, cause):
    with pytest.raises(SettingsError, match=f"got sound:80x48x9@24, but .*{cause}"):
        load_world(open_checkpoint(checkpoint), EngineOptions("torch"), planned_geometries(OPTIONS), None, Observer())
