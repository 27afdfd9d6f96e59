"""`evenstep verify`"""

import typer

from evenstep_service.commands._shared import USUAL
from evenstep_service.config.flags import PolicyFlags, with_flags
from evenstep_service.observability.terminal import StartupProgress, print_table
from evenstep_service.runtime.loader import calibration_of


@with_flags(f"{USUAL} --cache-dir")
def verify(policy: PolicyFlags) -> None:
    """Compare a checkpoint's engines with float32 torch. Tries each shape and whole requests. Exits 1 on failure."""
    source = policy.source()
    calibration = calibration_of(source)
    from evenstep_engines.startup.policy import verify_engines

    with StartupProgress() as progress:
        build, verdicts = verify_engines(
            source.open(), source.settings, source.options, progress, calibration=calibration
        )
    checks = [check for verdict in verdicts.values() for check in verdict.checks]
    rows = [
        (
            check.shape,
            check.route,
            " ".join(map(str, check.lengths)),
            check.measure,
            f"{check.error:.1e}",
            f"{check.limit:.1e}",
            "pass" if check.passed else "FAIL",
        )
        for check in checks
    ]
    print_table(("shape", "route", "prompt tokens", "measure", "error", "limit", "result"), rows)
    if actions := verdicts["denoise"].actions:
        typer.echo(f"The actions of a whole request are {actions.error:.1e} from float32's (relative L2).")
    passed = sum(check.passed for check in checks)
    subject = f"{build.backend.version()}, {build.precision}, on {build.backend.device_name()}"
    typer.echo(f"{subject}: {passed} of {len(checks)} checks passed.")
    raise typer.Exit(passed < len(checks))
