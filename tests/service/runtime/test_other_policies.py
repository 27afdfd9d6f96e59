"""What one policy's name or settings may not do to another, with real checkpoints."""

from contextlib import asynccontextmanager

import pytest
from safetensors.torch import load_file, save_file

from evenstep_engines.options import EngineOptions
from evenstep_policy.errors import SettingsError
from evenstep_service.config.source import PolicySet, PolicySource
from evenstep_service.errors import ServingError
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.loader import Loader
from evenstep_service.runtime.service import InferenceService
from tests.support.cases import TINY_EDGE
from tests.support.held_service import in_loop
from tests.support.pi05 import SO101, copy_of

pytestmark = pytest.mark.slow

SMALL = {"image_height": 96, "image_width": 128, "resolution": "256"}
AT_10_HZ = {"conditioning_fps": 10}


@pytest.fixture
def source(engine_cache):
    options = EngineOptions("torch", cache_dir=engine_cache, max_rows=1)
    return lambda checkpoint, settings: PolicySource(str(checkpoint), None, settings, options)


@asynccontextmanager
async def serving(common, **sources):
    service = InferenceService(Metrics())
    try:
        await (loader := Loader(service, PolicySet(sources, None, common))).load_first()
        yield loader
    finally:
        service.close()


@in_loop
async def test_an_unloaded_name_takes_no_policy_that_its_robots_would_misread(source, tmp_path):
    """In radians, the same motors give replies with the same columns, so no runner could tell."""
    for path in (radians := copy_of(SO101, tmp_path / "radians")).glob("*normalizer_processor.safetensors"):
        save_file({name: values.clone() / 57.3 for name, values in load_file(path).items()}, path)
    async with serving(source("", {}), arm=source(SO101, {})) as loader:
        await loader.unload("arm")
        with pytest.raises(ServingError, match=r"robots may still ask for arm: .* other units.*use another name"):
            await loader.load("arm", source(radians, {}))
        await loader.load("other", source(radians, {}))
        await loader.load("arm", source(SO101, {}))
        assert list(loader.sources) == ["other", "arm"]
        await loader.unload("arm")
        droid = await loader.load("arm", source(TINY_EDGE, SMALL))  # whose columns differ
        assert droid.loaded.policy.settings.robot.name == "droid"


@in_loop
async def test_a_rate_for_one_policy_does_not_replace_anothers(source):
    common, droid, so101 = source("", AT_10_HZ), source(TINY_EDGE, SMALL | AT_10_HZ), source(SO101, AT_10_HZ)
    refusal = "--conditioning-fps 10 applies to every policy, and this one's own is 15"
    with pytest.raises(SettingsError, match=f"policy droid: {refusal}"):
        async with serving(common, droid=droid, so101=so101):
            pass
    async with serving(common, droid=droid) as loader:  # alone, it is the one that the flag means
        assert (await loader.load("so101", so101)).loaded.policy.settings.conditioning_fps == 10
        with pytest.raises(ServingError, match=refusal):
            await loader.load("pushed", droid)
