import pytest

from tests.support.world import write_distilled_checkpoint, write_sound_checkpoint


@pytest.fixture(scope="session")
def sound_checkpoint(tmp_path_factory):
    """tiny-nano with sound, so it has every mode."""
    return write_sound_checkpoint(tmp_path_factory.mktemp("checkpoints") / "sound")


@pytest.fixture(scope="session")
def distilled_checkpoint(tmp_path_factory):
    return write_distilled_checkpoint(tmp_path_factory.mktemp("checkpoints") / "distilled")
