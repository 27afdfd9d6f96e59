"""What can be checked without a Docker engine."""

import json
import os
import re
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer
import yaml

from evenstep_service.commands import app
from evenstep_service.config.options import Listening
from tests.support.cases import ROOT

FILES = {"demo": ROOT / "docker-compose.yml", "gpu": ROOT / "deploy/compose/gpu.yml"}
DOCKERFILE = ROOT / "deploy/Dockerfile"


@pytest.fixture(scope="module")
def resolve(run_tool):
    def resolve(variant, **variables):
        flags = "--file", FILES[variant], "--env-file", os.devnull, "--profile", "*"
        env = {"PATH": os.environ["PATH"], **variables}
        return json.loads(run_tool("docker-compose", *flags, "config", "--format", "json", env=env))

    return resolve


@pytest.fixture(scope="module")
def projects(resolve):
    return {variant: resolve(variant) for variant in FILES}


@pytest.fixture(params=FILES)
def services(request, projects):
    return projects[request.param]["services"]


def on_host(service, path):
    """The file in the checkout that a service sees at this path."""
    (mount,) = (each for each in service["volumes"] if Path(path).is_relative_to(each["target"]))
    return Path(mount["source"], Path(path).relative_to(mount["target"]))


def published(project):
    return [port for service in project["services"].values() for port in service.get("ports", [])]


@pytest.mark.slow
def test_every_mounted_path_and_build_target_exists(services):
    mounts = [mount for service in services.values() for mount in service.get("volumes", [])]
    bound = [mount for mount in mounts if mount["type"] == "bind"]
    assert bound and all(Path(mount["source"]).exists() and mount["read_only"] for mount in bound)
    for build in (service["build"] for service in services.values() if "build" in service):
        assert f" AS {build['target']}\n" in Path(build["context"], build["dockerfile"]).read_text()


@pytest.mark.slow
def test_ports_are_on_loopback_and_the_variants_share_none(projects):
    ports = [port for project in projects.values() for port in published(project)]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)


@pytest.mark.slow
def test_the_toy_and_the_real_thing_cannot_meet_by_default(projects):
    demo, gpu = projects["demo"], projects["gpu"]
    assert demo["networks"]["default"]["name"] != gpu["networks"]["default"]["name"]
    assert "robot" in demo["services"] and "robot" not in gpu["services"]
    usual = {Listening().grpc_port, Listening().openpi_port}
    assert usual.isdisjoint(int(port["published"]) for port in published(demo))


@pytest.mark.slow
def test_images_are_pinned_and_nothing_runs_as_root(services):
    for service in services.values():
        if "image" in service:
            assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
            assert service["user"] not in ("root", "0") and service["healthcheck"]["test"]
        else:
            stage = DOCKERFILE.read_text().split(f" AS {service['build']['target']}\n")[1].split("\nFROM")[0]
            assert re.findall(r"^USER (\S+)", stage, re.MULTILINE)[-1] not in ("root", "0")


@pytest.mark.slow
def test_the_commands_and_variables_are_ones_that_evenstep_takes(services):
    commands = typer.main.get_command(app).commands
    variables = {parameter.envvar for parameter in commands["serve"].params}
    for service in (service for service in services.values() if "build" in service):
        name, *arguments = service["command"]
        commands[name].make_context(name, arguments)  # parses, and runs nothing
        assert {name for name in service["environment"] if name.startswith("EVENSTEP_")} <= variables
    assert set(re.findall(r"EVENSTEP_\w+", DOCKERFILE.read_text())) <= variables


@pytest.mark.slow
def test_a_token_is_passed_on_only_where_one_is_set(resolve, projects):
    for variant, name in (("demo", "server"), ("demo", "robot"), ("gpu", "server")):
        assert projects[variant]["services"][name]["environment"]["EVENSTEP_TOKEN"] is None
        assert resolve(variant, EVENSTEP_TOKEN="abc")["services"][name]["environment"]["EVENSTEP_TOKEN"] == "abc"


@pytest.mark.slow
def test_grafana_finds_its_dashboard_and_prometheus_which_finds_the_server(services):
    def read(name, path):
        return yaml.safe_load(on_host(services[name], path).read_text())

    (provider,) = read("grafana", "/etc/grafana/provisioning/dashboards/evenstep.yml")["providers"]
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert str(home.parent) == provider["options"]["path"] and on_host(services["grafana"], home).is_file()
    (source,) = read("grafana", "/etc/grafana/provisioning/datasources/prometheus.yml")["datasources"]
    url = urlsplit(source["url"])
    assert url.port == services[url.hostname]["ports"][0]["target"]
    (job,) = read("prometheus", "/etc/prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"server:{Listening().metrics_port}"]}] and "server" in services


def test_the_build_context_holds_every_package():
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]["find"]["where"]
    packages = {path.parent for folder in folders for path in (ROOT / folder).glob("evenstep_*/__init__.py")}
    assert kept == {str(path.relative_to(ROOT)) for path in packages} | {"pyproject.toml", "constraints.txt"}


@pytest.mark.slow
def test_hadolint_finds_nothing(run_tool):
    assert run_tool("hadolint", "--failure-threshold", "style", DOCKERFILE) == ""
