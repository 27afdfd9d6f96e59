"""Measures the README's table on this machine's GPU, most important first, and runs the `gpu` tests.

It needs no network and no installed evenstep. Each part has a process, so that one that hangs or crashes costs only
its own results.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from scripts.gpu_parts.report import USUAL_PARTS, Report, markdown, write  # noqa: E402

REPORT_VERSION = 2
PARTS = (*USUAL_PARTS, "serve", "tensorrt", "onnxruntime")
SERVE_TEST = "tests/gpu/test_serve_on_gpu.py"
PYTEST_PARTS = {"tests": ["tests/gpu", f"--ignore={SERVE_TEST}"], "serve": [SERVE_TEST]}
# Those that a server imports and that machines set up for training tend to lack, by module.
SERVER_PACKAGES = {
    "grpc_health": "grpcio-health-checking",
    "grpc_reflection": "grpcio-reflection",
    "mcap": "mcap",
    "websockets": "websockets",
}
KERNEL_CACHES = {"TRITON_CACHE_DIR": "triton", "CUDA_CACHE_PATH": "cuda"}
PROBE_SECONDS = 120
STOP_SECONDS = 25  # in which a part that is interrupted ends its server


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"), help="where the report goes")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=USUAL_PARTS)
    parser.add_argument("--seconds", type=float, default=570, help="time for all parts together")
    parser.add_argument("--precision", choices=("bf16", "fp16", "fp32"), default="bf16", help="in place of bf16")
    parser.add_argument("--kernels", default="auto", help="as `evenstep serve` takes it")
    parser.add_argument("--cache-dir", type=Path, help="keep engines and kernels here; by default it starts cold")
    parser.add_argument("--rehearse", action="store_true", help="use a tiny model, and the CPU if there is no GPU")
    parser.add_argument("--layers", type=int, help="rehearse at the published widths, with this many layers")
    arguments = parser.parse_args()
    if arguments.layers is not None and arguments.layers < 1:
        parser.error(f"--layers: got {arguments.layers}, need 1 or more")
    arguments.rehearse |= arguments.layers is not None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is ended too
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        return check(arguments, Path(folder))


def check(arguments: argparse.Namespace, folder: Path) -> int:
    deadline, names = time.monotonic() + arguments.seconds, [name for name in PARTS if name in arguments.parts]
    parts = {name: {"status": "not run", "reason": "no time was left"} for name in names}
    report: Report = {"version": REPORT_VERSION, "passed": False, "rehearsal": arguments.rehearse, "parts": parts}
    try:
        write(arguments.output, report)
    except OSError as error:
        sys.exit(f"gpu-check: cannot write {arguments.output}: {error.strerror}")
    cache = (arguments.cache_dir or folder / "cache").absolute()
    if absent := [package for module, package in SERVER_PACKAGES.items() if find_spec(module) is None]:
        sys.exit(f"gpu-check: the server needs more packages; pip install {' '.join(absent)}")
    prepare_environment(cache)
    job = {name: getattr(arguments, name) for name in ("precision", "kernels", "rehearse", "layers")}
    write(folder / "job.json", job | {"cache": str(cache)})
    machine = run_part("machine", folder, PROBE_SECONDS)
    if machine["status"] != "passed":
        sys.exit("\n".join([*machine["log"], f"gpu-check: cannot start: {machine['reason']}"]))
    report |= machine["found"] | {"precision": arguments.precision}
    write(arguments.output, report)
    if report["unfit"] and not arguments.rehearse:
        sys.exit(f"gpu-check: {report['unfit']}; --rehearse tries this script without measuring anything")
    for name in names:
        if name == "tests" and report["gpu"] and report["unfit"]:
            parts[name] = {"status": "skipped", "reason": "they compare numbers, and this GPU computes none"}
        elif (left := deadline - time.monotonic()) > 0:
            # One that hangs leaves half of the time to the others.
            parts[name] = run_part(name, folder, left if name == names[-1] else min(left, arguments.seconds / 2))
        print(f"{name}: {parts[name]['status']} {parts[name].get('reason', '')}".rstrip(), file=sys.stderr)
        write(arguments.output, report)
    report["passed"] = {part["status"] for part in parts.values()} - {"skipped"} == {"passed"}
    write(arguments.output, report)
    print(f"report: {arguments.output}\n", file=sys.stderr)
    print(markdown(report))
    return 0 if report["passed"] else 1


def prepare_environment(cache: Path) -> None:
    """Sets the variables of the parts and their servers."""
    paths = [ROOT, *(ROOT / name for name in ("policy", "engines", "service", "clients"))]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [*paths, os.environ.get("PYTHONPATH")])))
    os.environ.update({variable: str(cache / name) for variable, name in KERNEL_CACHES.items()})


def run_part(name: str, folder: Path, seconds: float) -> Report:
    results, log = folder / f"{name}.results", folder / f"{name}.log"
    if name in PYTEST_PARTS:
        command = ["pytest", "-v", "-m", "gpu", "-p", "no:cacheprovider", f"--junitxml={results}", *PYTEST_PARTS[name]]
    else:
        command = ["scripts.gpu_parts.measure", name, str(results)]
    started = time.monotonic()
    status = run_within([sys.executable, "-m", *command], log, seconds)
    part: Report = {"status": status, "seconds": time.monotonic() - started}
    with suppress(OSError, ElementTree.ParseError):  # it may have ended before writing anything
        part |= read_tests(results) if name in PYTEST_PARTS else json.loads(results.read_bytes())
    if status != "passed":
        lines = log.read_text(errors="replace").strip().splitlines()[-80:]
        reason = f"after {seconds:.0f} s" if status == "timed out" else lines[-1] if lines else "its log is empty"
        part |= {"reason": reason, "log": lines}
    elif name in PYTEST_PARTS and part["tests"] == part["skipped"]:
        part |= {"status": "skipped", "reason": "no test could run"}
    return part


def run_within(command: list[str], log: Path, seconds: float) -> str:
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        process.send_signal(signal.SIGINT)  # its server has a session of its own, which only the part can end
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_tests(junit: Path) -> Report:
    """The counts, and whatever the tests measured."""
    suite = next(ElementTree.parse(junit).iter("testsuite"))
    measured = {each.attrib["name"]: json.loads(each.attrib["value"]) for each in suite.iterfind("properties/property")}
    return {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")} | measured


if __name__ == "__main__":
    sys.exit(main())
