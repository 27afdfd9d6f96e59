import pytest
import yaml

from tests.support.cases import ROOT

PROMETHEUS = ROOT / "deploy/prometheus"
RULES = [rule for group in yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"] for rule in group["rules"]]


@pytest.mark.slow
def test_promtool_accepts_the_config_and_its_rules(run_tool):
    assert f"{len(RULES)} rules found" in run_tool("promtool", "check", "config", PROMETHEUS / "prometheus.yml")


@pytest.mark.slow
def test_each_alert_is_shown_firing_and_quiet(run_tool):
    run_tool("promtool", "test", "rules", PROMETHEUS / "alerts.test.yml")
    tests = yaml.safe_load((PROMETHEUS / "alerts.test.yml").read_text())["tests"]
    shown = {(check["alertname"], bool(check["exp_alerts"])) for test in tests for check in test["alert_rule_test"]}
    assert shown == {(rule["alert"], firing) for rule in RULES for firing in (True, False)}


def test_each_alert_links_to_its_runbook_entry():
    for rule in RULES:
        page, anchor = rule["annotations"]["runbook"].split("#")
        assert anchor == rule["alert"].lower()
        assert f"\n### {rule['alert']}\n" in (ROOT / page).read_text()
