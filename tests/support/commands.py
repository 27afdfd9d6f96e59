"""Runs a command in this process, which spares it the seconds that importing torch takes."""

import json
from unittest.mock import patch

from typer.testing import CliRunner

from evenstep_service.commands import app
from tests.support.server import environment


def run_here(*arguments):
    """The exit status and stdout. The error that the command would print is raised."""
    with patch.dict("os.environ", environment(), clear=True):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout


def json_of(*arguments, status=0):
    code, printed = run_here(*arguments, "--json")
    assert code == status, printed
    return json.loads(printed)
