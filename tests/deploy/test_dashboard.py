"""The dashboard's shape against Grafana's schema, and its queries against a real Prometheus. Nothing renders it."""

import json
import math
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
import yaml

from evenstep_client import PolicyClient
from tests.support.cases import ROOT, TINY_EDGE, TINY_NANO
from tests.support.server import QUICK_TORCH, Server

PROMETHEUS = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/evenstep.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
SMALL_IMAGES = ["--resolution", "128x96", "--image-height", 96, "--image-width", 128]
STATE = {
    "observation/image": np.zeros((96, 128, 3), np.uint8),
    "observation/joint_position": np.zeros(7),
    "observation/gripper_position": 0.0,
}
PROMPTS = ("lift the cup", "lift the cup", "open the drawer")
CHUNK_SIZES = {"arm": 32, "hand": 8}  # by policy


def as_typescript(name, text):
    dashboard = json.loads(text)
    lines = ['import type { DashboardJson, PanelJson } from "./dashboard-types";']
    lines.append(f"export const {name}: DashboardJson = {text};")
    for panel in dashboard["panels"]:
        if panel["type"] != "row":
            own = {"options": panel["options"]}
            if custom := panel["fieldConfig"]["defaults"].get("custom"):
                own["custom"] = custom
            lines.append(f'export const panel{panel["id"]}: PanelJson["{panel["type"]}"] = {json.dumps(own)};')
    return "\n".join(lines)


@pytest.mark.slow
def test_the_dashboard_passes_grafanas_schema_and_misspelt_ones_fail(run_tool, node_modules, tmp_path):
    text = json.dumps(DASHBOARD)
    mistakes = {"gridPso": "gridPos", "colourMode": "colorMode", "absolut": "absolute", "stackng": "stacking"}
    variants = {wrong: text.replace(f'"{right}"', f'"{wrong}"', 1) for wrong, right in mistakes.items()}
    for name, variant in (variants | {"committed": text}).items():
        (tmp_path / f"{name}.ts").write_text(as_typescript(name, variant))
    shutil.copy(Path(__file__).with_name("dashboard-types.ts"), tmp_path)
    (tmp_path / "node_modules").symlink_to(node_modules)
    flags = "--noEmit", "--strict", "--skipLibCheck", "--lib", "es2020", "--module", "preserve"
    errors = run_tool("tsc", *flags, *(path.name for path in tmp_path.glob("*.ts")), cwd=tmp_path, succeeds=False)
    assert set(re.findall(r"^(\S+)\.ts\(", errors, re.MULTILINE)) == set(mistakes), errors


def wait_for(condition, what):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still no {what}"
        time.sleep(0.1)
    return found


@contextmanager
def prometheus(program, folder, target):
    """The committed config, scraping one server quickly under two names. Yields a function that queries it."""
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(PROMETHEUS / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target], "labels": {"instance": i}} for i in "ab"]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    log = folder / "log"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"
    with log.open("wb") as output:
        process = subprocess.Popen([program, *flags], cwd=folder, stderr=output)

    def query(expression, policy=DASHBOARD["templating"]["list"][1]["allValue"]):
        connection = HTTPConnection(address, timeout=30)
        try:
            expression = re.sub(r"\$__(rate_interval|range)", "5m", expression).replace("$policy", policy)
            connection.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
            answer = json.load(connection.getresponse())
        finally:
            connection.close()
        assert answer["status"] == "success", (expression, answer)
        return [(series["metric"], float(series["value"][1])) for series in answer["data"]["result"]]

    try:
        wait_for(lambda: process.poll() is not None or "Server is ready" in log.read_text(), "Prometheus")
        assert process.poll() is None, log.read_text()
        address = re.search(r'Listening on" .*address=(\S+)', log.read_text())[1]
        yield query
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server(find_tool, tmp_path_factory):
    find_tool("prometheus")
    with (config := tmp_path_factory.mktemp("policies") / "evenstep.toml").open("w") as file:
        for (name, size), checkpoint in zip(CHUNK_SIZES.items(), (TINY_EDGE, TINY_NANO), strict=True):
            file.write(f'[policies.{name}]\ncheckpoint = "{checkpoint}"\naction-chunk-size = {size}\n')
    with Server("--config", config, *QUICK_TORCH, *SMALL_IMAGES) as server:
        yield server


@pytest.fixture(scope="module")
def query(server, find_tool, tmp_path_factory):
    with prometheus(find_tool("prometheus"), tmp_path_factory.mktemp("prometheus"), server.metrics_address) as query:
        wait_for(lambda: len(query("evenstep_ready")) == 2, "first scrape")
        for policy in CHUNK_SIZES:
            with PolicyClient(server.grpc_address, timeout=60, policy=policy) as client:
                for prompt in PROMPTS:
                    client.infer({"prompt": prompt, **STATE})
                with pytest.raises(Exception, match="num_steps"):
                    client.infer({"prompt": "lift the cup", **STATE}, num_steps=100_000)
        wait_for(lambda: len(query('evenstep_requests_total{reason="INVALID_INPUT"} == 1')) == 4, "last scrape")
        yield query


@pytest.mark.parametrize("policy", [".*", *CHUNK_SIZES])
@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_returns_data(query, title, policy):
    assert PANELS[title]["targets"]
    for target in PANELS[title]["targets"]:
        series = query(target["expr"], policy)
        assert series and all(math.isfinite(value) for _, value in series), (target["expr"], series)
        in_legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert all(in_legend <= labels.keys() for labels, _ in series)
        if "policy" in in_legend:
            assert {labels["policy"] for labels, _ in series} == (CHUNK_SIZES.keys() if policy == ".*" else {policy})
        if PANELS[title]["type"] != "table":
            assert len({tuple(labels[name] for name in in_legend) for labels, _ in series}) == len(series)


def test_panels_show_what_happened_on_both_replicas(query):
    def shown(title, label):
        series = query(PANELS[title]["targets"][0]["expr"])
        return {labels.get(label): value for labels, value in series if value}

    assert shown("Ready replicas", None) == {None: 2}
    assert shown("Recompiles since ready", None) == {}
    assert shown("Refusals by reason", "reason").keys() == {"INVALID_INPUT"}
    assert shown("p99 for new and cached prompts", "prompt").keys() == {"new", "cached"}
    assert shown("Answered requests", "instance").keys() == {"a", "b"}


def test_each_policys_latency_is_held_against_its_own_chunk(query):
    def by_policy(target):
        return {labels["policy"]: value for labels, value in query(target["expr"])}

    chunks = by_policy(PANELS["Latency against the chunk's duration"]["targets"][2])
    assert chunks == pytest.approx({name: size / 15 for name, size in CHUNK_SIZES.items()})
    p99 = by_policy(PANELS["Latency against the chunk's duration"]["targets"][1])
    shares = by_policy(PANELS["p99 latency, of a chunk"]["targets"][0])
    assert shares == pytest.approx({name: p99[name] / chunks[name] for name in chunks})


def test_every_series_that_a_panel_or_an_alert_selects_exists(query):
    rules = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"][0]["rules"]
    targets = [target for panel in PANELS.values() for target in panel["targets"]]
    text = " ".join(each["expr"] for each in rules + targets)
    selectors = set(re.findall(r"\b(?:evenstep_\w+|process_\w+|up\b)(?:{[^}]*})?", text))
    assert len(selectors) > len(rules)
    assert [selector for selector in selectors if not query(selector)] == []


def test_promtool_accepts_the_metrics(server, run_tool):
    run_tool("promtool", "check", "metrics", input=server.get("/metrics")[1])


def test_the_manual_lists_every_metric(server):
    exported = set(re.findall(r"^# TYPE (evenstep_\w+)(?<!_created) ", server.get("/metrics")[1], re.MULTILINE))
    assert "evenstep_ready" in exported
    assert exported <= set(re.findall(r"`(evenstep_\w+)`", (ROOT / "docs/monitoring.md").read_text()))
