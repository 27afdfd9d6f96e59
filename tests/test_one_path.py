"""DROID is a robot like the others: only its own files and the edge's translation ask whether a robot is DROID."""

import ast
import re
import subprocess
import sys

from tests.support.cases import ROOT

MAY_ASK = {
    # Its own files, and the two in which Cosmos3 falls back on it where nothing describes a robot.
    *(f"policy/evenstep_policy/robots/{name}.py" for name in ("built_in", "choice", "droid")),
    *(f"policy/evenstep_policy/cosmos3/{name}.py" for name in ("settings", "checkpoint/training")),
    # The edge: the wire, the flags of `infer`, stored recordings, and NVIDIA's recipes and HTTP protocol.
    *(f"clients/evenstep_client/protocol/{name}.py" for name in ("droid", "openpi", "proto")),
    *(f"clients/cpp/src/{name}" for name in ("droid.h", "messages.cc", "names.cc")),
    "service/evenstep_service/messages.py",
    "service/evenstep_service/frontends/openpi/session.py",
    "service/evenstep_service/storage/recording/messages.py",
    "service/evenstep_service/runtime/http_policies.py",
    "service/evenstep_service/commands/infer.py",
    "policy/evenstep_policy/cosmos3/checkpoint/recipes.py",
}
DROID = re.compile(r"droid|midtrain|joint_pos\b|named_space|kEndEffectorPose|[=<>] ActionSpace::kJointPosition", re.I)


def questions(path):
    """The file's conditions and comparisons. Of C++, every line of code."""
    if path.suffix != ".py":
        return [line.partition("//")[0] for line in path.read_text().splitlines() if not line.startswith("#include")]
    nodes = list(ast.walk(ast.parse(path.read_text())))
    tests = [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp | ast.While)]
    tests += [test for node in nodes if isinstance(node, ast.comprehension) for test in node.ifs]
    return map(ast.unparse, tests + [node for node in nodes if isinstance(node, ast.Compare | ast.MatchValue)])


def test_nothing_else_branches_on_droid():
    patterns = [f"{folder}/*/**/*.py" for folder in ("policy", "engines", "service", "clients")] + ["clients/cpp/src/*"]
    paths = [path for pattern in patterns for path in ROOT.glob(pattern) if DROID.search(path.read_text())]
    asking = {str(path.relative_to(ROOT)) for path in paths if any(map(DROID.search, questions(path)))}
    assert asking - MAY_ASK == set()
    assert "clients/evenstep_client/protocol/droid.py" in asking and "clients/cpp/src/droid.h" in asking


def test_droid_is_served_without_pydantic():
    """`make gpu-check` runs on machines that lack it."""
    program = """
import sys
sys.modules["pydantic"] = None
import evenstep_service.commands, evenstep_service.server
from evenstep_policy.cosmos3.settings import resolve_settings
from evenstep_service.config.options import ServingOptions
from evenstep_service.runtime.robot_limits import LimitChoice
settings = resolve_settings("edge", {"robot": "droid"}, {})
print(settings.description(LimitChoice(ServingOptions(limits="fr3")).apply(settings.robot))["columns"][0]["max_jerk"])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == f"{[5000.0] * 7}\n", result.stderr
