"""Writes the Python stubs for proto/, or with --check fails if the committed ones differ.

Run it through `make stubs`, whose old grpcio-tools writes code that loads under protobuf 5 to 7.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STUBS = ROOT / "clients/evenstep_client/v1"


def generate() -> dict[str, str]:
    protos = sorted(str(path.relative_to(ROOT)) for path in (ROOT / "proto").rglob("*.proto"))
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs, *protos], cwd=ROOT, check=True)
        return {path.name: relocate(path.read_text()) for path in Path(folder, "evenstep/v1").iterdir()}


def relocate(source: str) -> str:
    """Points imports, and the module name that message classes report, at the client's package."""
    source = source.replace("from evenstep.v1 import", "from evenstep_client.v1 import")
    return re.sub(r"'evenstep\.v1\.(\w+_pb2)'", r"'evenstep_client.v1.\1'", source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    check = parser.parse_args().check
    wanted = generate()
    present = {path.name: path.read_text() for path in STUBS.glob("*_pb2*")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"{', '.join(stale)} no longer match proto/; run `make stubs`")
    for name in stale:
        if name in wanted:
            (STUBS / name).write_text(wanted[name])
        else:
            (STUBS / name).unlink()


if __name__ == "__main__":
    main()
