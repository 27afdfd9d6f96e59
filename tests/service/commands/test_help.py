"""`--help`, `--help-all`, and the flags that messages tell users to pass."""

import ast
import re
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from evenstep_service.commands import app
from tests.support.cases import ROOT

GROUP = typer.main.get_command(app)
COMMANDS = {
    f"{name} {inner}".strip(): command
    for name, each in GROUP.commands.items()
    for inner, command in getattr(each, "commands", {"": each}).items()
}
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9](?![\w-])")
OF_OTHER_PROGRAMS = {
    *(("__init__.py", name) for name in ("--checkpoint-path", "--config-file")),  # NVIDIA's export script
    *(("doctor.py", name) for name in ("--query-gpu", "--format", "--force-reinstall")),  # nvidia-smi and pip
    ("guardrails.py", "--no-deps"),
}


def printed(*words):
    result = CliRunner().invoke(app, words, env={"EVENSTEP_CONFIG": "absent.toml"}, terminal_width=78)  # 80 columns
    assert result.exit_code == 0, result.output
    return result.output


def squeezed(text):
    """Lines break at spaces and after hyphens."""
    return "".join(text.split())


def flags_of(command):
    return {name for each in COMMANDS[command].params for name in (*each.opts, *each.secondary_opts)}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_70_lines_with_room_for_four_more_flags_of_serve(command):
    lines = printed(*command.split(), "--help").splitlines()
    assert len(lines) + (4 * 3 if command == "serve" else 0) <= 70
    assert max(map(len, lines)) <= 80 and any(line.startswith("  --help-all") for line in lines)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_all_has_every_flag_with_its_whole_text_and_its_variable(command):
    text = printed(*command.split(), "--help-all")
    assert max(map(len, text.splitlines())) <= 80
    for each in COMMANDS[command].params:
        assert each.help.endswith("."), each.name
        assert all(squeezed(part) in squeezed(text) for part in (each.opts[0], each.help, each.envvar or ""))


def test_serve_keeps_rare_flags_and_nvidias_for_help_all():
    usual, every = (set(re.findall(r"^  (--\S+)", printed("serve", word), re.M)) for word in ("--help", "--help-all"))
    assert {"--checkpoint", "--config", "--robot", "--host", "--token", "--tls-cert", "--on-limit"} <= usual < every
    assert {"--max-rows", "--shift", "--checkpoint-path", "--sampler", "--dump-dir"} <= every - usual


@pytest.mark.parametrize("command", COMMANDS)
def test_the_list_of_commands_has_whole_sentences(command):
    *group, name = command.split()
    summary = re.match(r".+?\.(?= |$)", COMMANDS[command].help)[0]
    assert squeezed(name + summary) in squeezed(printed(*group, "--help"))


def test_help_imports_nothing_heavy():
    code = "import sys, evenstep_service.commands; print(sorted({'torch', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def texts_in(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [
        node.value for node in set(nodes) - docstrings if isinstance(node, ast.Constant) and type(node.value) is str
    ]


def test_a_message_names_only_flags_of_the_commands_that_can_print_it():
    """Any command may load a policy, so such a message has to name the command of a flag that only some have."""
    everywhere = flags_of("verify") & flags_of("build") & flags_of("infer") & flags_of("serve")
    anywhere = set().union(*map(flags_of, COMMANDS)) | {"--help", "--help-all", "--version"}
    service = ROOT / "service/evenstep_service"
    allowed = dict.fromkeys(service.rglob("*.py"), anywhere)
    allowed |= dict.fromkeys([*ROOT.glob("policy/**/*.py"), *ROOT.glob("engines/**/*.py")], everywhere)
    in_the_world_model = flags_of("serve") & flags_of("build") & flags_of("generate")
    allowed |= {path: in_the_world_model for path in allowed if path.parent.name == "world"}
    allowed[ROOT / "policy/evenstep_policy/fence.py"] = flags_of("serve")  # only a server has a fence
    allowed[service / "runtime/http_policies.py"] = flags_of("serve") & flags_of("build")
    for command in COMMANDS.keys() - {"serve"}:
        allowed |= dict.fromkeys(service.glob(f"commands/{command}.py"), flags_of(command))
    del allowed[service / "config/nvidia_flags.py"]
    wrong = []
    for path, flags in allowed.items():
        for text in texts_in(path):
            named = [flags_of(command) for command in COMMANDS if re.search(rf"(`|evenstep |or ){command}\b", text)]
            wrong += [(path.name, name) for name in set(FLAG.findall(text)).difference(flags, *named)]
    assert sorted(set(wrong) - OF_OTHER_PROGRAMS) == []
