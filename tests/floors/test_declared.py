"""What can be checked about the declared versions without installing them. `make test-floors` does the rest."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.floors.declared import floors, requirements
from tests.support.cases import ROOT

KNOWN_GOOD = {
    "av": "17",  # earlier ones decode BT.709 colours wrongly
    "onnxruntime": "1.24.1",
    "onnxscript": "0.6.0",
    "huggingface-hub": "1.32",  # diffusers needs this, and the next
    "safetensors": "0.8",
}


@pytest.mark.parametrize(("name", "version"), KNOWN_GOOD.items())
def test_no_floor_admits_a_version_that_is_known_to_fail(name, version):
    assert floors()[name] >= Version(version)


def test_every_dependency_has_a_floor():
    assert {canonicalize_name(each.name) for each in requirements(extras=False)} == floors(extras=False).keys()


def test_the_clients_floors_are_the_servers_but_for_grpcio():
    """Only a server needs grpcio's bound on messages. `make test-floors` tests the client on its own floors too."""
    client, server = floors("clients"), floors()
    assert client.pop("grpcio") <= server["grpcio"] and client.items() <= server.items()


@pytest.fixture
def pins():
    lines = [line.partition("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line]
    return {canonicalize_name(name): version for name, _, version in lines}


def test_the_images_and_the_tensorrt_extras_are_pinned(pins):
    installs = re.findall(r"pip install .*", (ROOT / "deploy/Dockerfile").read_text())
    assert installs and all("--constraint constraints.txt" in line for line in installs)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra in ("tensorrt", "tensorrt-cu12", "tensorrt-rtx"):
        assert {canonicalize_name(Requirement(line).name) for line in extras[extra]} <= pins.keys(), extra


def test_the_pins_are_within_the_declared_ranges(pins):
    assert floors(extras=False).keys() <= pins.keys()
    for requirement in requirements():
        if pin := pins.get(canonicalize_name(requirement.name)):  # some extras are not installed
            assert pin in requirement.specifier, requirement
