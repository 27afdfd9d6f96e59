"""The hosted workflow, as far as it can be checked without GitHub."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

WORKFLOW = Path(__file__).parents[2] / ".github/workflows/test.yml"


def test_actionlint_accepts_it(run_tool):
    run_tool("actionlint", *WORKFLOW.parent.glob("*.yml"))


def test_actionlint_would_notice_a_misspelt_key(run_tool):
    broken = WORKFLOW.read_text().replace("runs-on", "run-on")
    assert "run-on" in run_tool("actionlint", "-", input=broken, succeeds=False)
