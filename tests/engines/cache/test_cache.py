"""What the engine cache promises, on real files and processes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from evenstep_engines.cache import manifest, prune
from evenstep_engines.cache.build_process import Builder, BuildError
from evenstep_engines.cache.identity import execution_identity
from evenstep_engines.cosmos3.graphs import graph_spec
from evenstep_engines.errors import CacheError
from evenstep_engines.store import file_digest
from tests.support.cases import ROOT, TINY_EDGE
from tests.support.toy_cache import TOY_BACKEND, fetch, flip_byte, toy_spec

# Root ignores permissions, so a child that tests them gives its rights up first.
AS_ANOTHER_USER = "import os; os.getuid() or os.setuid(65534)"


@pytest.fixture(autouse=True)
def toy_backend(monkeypatch):
    monkeypatch.syspath_prepend(TOY_BACKEND)


@pytest.fixture
def public_folder():
    """Other users cannot enter `tmp_path`."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@contextmanager
def starting(*arguments, first="pass"):
    program = f"import sys; from tests.support.toy_cache import main; {first}; main(*sys.argv[1:])"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(*arguments, first):
    with starting(*arguments, first=first) as process:
        return process.communicate()[0].splitlines()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def builder_at_work(cache):
    pid = wait_for(lambda: "".join(path.read_text() for path in cache.glob("engines/*.draft-*/pid")))
    return psutil.Process(int(pid))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def folders(cache):
    return [path for path in (cache / "engines").iterdir() if path.is_dir()]


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_second_start_builds_nothing_and_keeps_the_verdict(tmp_path):
    first, events = fetch(tmp_path)
    assert first.fresh and events == ["built"]
    (first.path / "verdict.json").write_text("{}")
    second, events = fetch(tmp_path, toy_spec(fault="error"), may_build=False)
    assert (second.path, second.fresh, events) == (first.path, False, [])
    assert (second.path / "verdict.json").exists()


DAMAGE = {
    "flipped byte": lambda folder: flip_byte(folder / "engine.bin"),
    "truncated engine": lambda folder: os.truncate(folder / "engine.bin", 100),
    "missing engine": lambda folder: (folder / "engine.bin").unlink(),
    "truncated manifest": lambda folder: os.truncate(folder / "manifest.json", 100),
    "missing manifest": lambda folder: (folder / "manifest.json").unlink(),
    "manifest of another type": lambda folder: (folder / "manifest.json").write_text("[1]"),
    "no checksums": lambda folder: edit_manifest(folder, files={}),
    "malformed checksums": lambda folder: edit_manifest(folder, files={"engine.bin": 3}),
    "another identity": lambda folder: edit_manifest(folder, identity={"backend": "toy", "graph": "encode"}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_never_returned(tmp_path, caplog, damage):
    path = fetch(tmp_path)[0].path
    good = (path / "engine.bin").read_bytes()
    (path / "verdict.json").write_text("{}")
    DAMAGE[damage](path)
    with pytest.raises(CacheError, match="--no-build.*damaged"):
        fetch(tmp_path, may_build=False)
    assert fetch(tmp_path)[1] == ["built", "damaged"]
    assert "rebuilding the encode engine: damaged" in caplog.text
    assert (path / "engine.bin").read_bytes() == good and not (path / "verdict.json").exists()
    assert folders(tmp_path) == [path]


@pytest.fixture
def identify(tmp_path):
    """The real identity of a copy of a real checkpoint, as it is on the disk at each call."""
    from evenstep_engines.cosmos3.plan import Cosmos3Plan
    from evenstep_policy.checkpoint import open_checkpoint
    from evenstep_policy.cosmos3.policy import policy_geometry

    shutil.copytree(TINY_EDGE, tmp_path / "checkpoint")

    def identify(version="toy 1", **changes):
        checkpoint = open_checkpoint(tmp_path / "checkpoint")
        geometry = policy_geometry(checkpoint.config, checkpoint.resolve_settings({}))
        spec = replace(graph_spec("encode", checkpoint, geometry, Cosmos3Plan(), "fp32"), **changes)
        backend = SimpleNamespace(name="toy", version=lambda: version, device_name=lambda: "CPU")
        return execution_identity(spec, backend, tmp_path)

    return identify


def change_weights(tmp_path):
    """Keeps the size and the modification time, as `rsync -t --inplace` may."""
    [path] = tmp_path.glob("checkpoint/vae/*.safetensors")
    before = path.stat()
    flip_byte(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("field", "changes"),
    [("weights", {}), ("precision", {"precision": "bf16"}), ("backend_version", {"version": "toy 2"})],
)
def test_an_outdated_entry_is_rebuilt_and_the_field_named(tmp_path, caplog, identify, field, changes):
    old = identify()
    fetch(tmp_path, identity=old)
    if field == "weights":
        change_weights(tmp_path)
    new = identify(**changes)
    with pytest.raises(CacheError, match=f"--no-build.*{field} changed"):
        fetch(tmp_path, identity=new, may_build=False)
    assert fetch(tmp_path, identity=new)[1] == ["built", field]
    assert f"{field} changed from {old[field]!r} to {new[field]!r}" in caplog.text
    assert fetch(tmp_path, identity=old)[1] == []  # another server may still want it


def test_weights_are_read_once_until_they_change(tmp_path, identify, monkeypatch):
    from evenstep_policy.checkpoint import weights

    read, real = [], weights.hash_file
    monkeypatch.setattr(weights, "hash_file", lambda path: read.append(path) or real(path))
    first = identify()
    assert identify() == first and len(read) == 1
    [note] = (tmp_path / "digests").iterdir()
    os.truncate(note, 10)
    assert identify() == first and len(read) == 2
    change_weights(tmp_path)
    assert identify() != first and len(read) == 3


def test_an_engine_is_read_again_only_once_it_changes_or_after_a_week(tmp_path, monkeypatch):
    path, read = fetch(tmp_path)[0].path, []
    monkeypatch.setattr(manifest, "file_digest", lambda file: read.append(file.name) or file_digest(file))

    def reads():
        read.clear()
        assert not fetch(tmp_path)[0].fresh
        return read.count("engine.bin")

    (path / manifest.CHECKED_FILE).unlink(missing_ok=True)
    monkeypatch.setattr(manifest, "_SETTLE_NS", 10**15)
    assert [reads(), reads()] == [1, 1]  # too new for its stamp to be trusted
    monkeypatch.setattr(manifest, "_SETTLE_NS", 0)
    assert [reads(), reads()] == [1, 0]
    prune.list_items(tmp_path)
    assert "engine.bin" in read
    note = json.loads((path / manifest.CHECKED_FILE).read_text())
    for spoilt in (json.dumps(note | {"checked_at": time.time() - 8 * 86400}), "[1]", "{"):
        (path / manifest.CHECKED_FILE).write_text(spoilt)
        assert [reads(), reads()] == [1, 0]

    before = (path / "engine.bin").stat()
    flip_byte(path / "engine.bin")
    while (path / "engine.bin").stat().st_ctime_ns == before.st_ctime_ns:  # what the settling time stands for
        (path / "engine.bin").touch()
    os.utime(path / "engine.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fetch(tmp_path)[1] == ["built", "damaged"]
    assert reads() == 0  # the build has read it


def test_the_reason_comes_from_the_nearest_relative_and_strangers_give_none(tmp_path):
    fetch(tmp_path)
    fetch(tmp_path, weights="second", precision="fp16")
    assert fetch(tmp_path, backend_version="toy 2")[1] == ["built", "backend_version"]
    assert fetch(tmp_path, toy_spec(source="another robot"), weights="third")[1] == ["built"]
    assert fetch(tmp_path, geometry=[192, 256])[1] == ["built"]


def test_pruning_keeps_an_engine_until_every_checkpoint_that_took_it_has_moved_on(tmp_path):
    def take(source, weights, tensors):
        return fetch(tmp_path, toy_spec(source), weights=weights, tensors=tensors)[0].path

    common = take("base", "first", "text tower")
    assert take("fine-tune", "second", "text tower") == common != take("base", "third", "another tower")
    assert list(prune.prune(tmp_path)) == []
    take("fine-tune", "fourth", "another tower")
    assert [(item.path, item.state) for item, _ in prune.prune(tmp_path)] == [(common, "superseded")]


def test_no_build_refuses_an_empty_cache_and_writes_nothing(tmp_path):
    with pytest.raises(CacheError, match="no usable toy encode engine.*evenstep build"):
        fetch(tmp_path, may_build=False)
    assert not list(tmp_path.iterdir())


def test_a_newer_manifest_is_refused_and_kept(tmp_path):
    path = fetch(tmp_path)[0].path
    (path / "manifest.json").write_text('{"version": 2}')
    with pytest.raises(CacheError, match="manifest version 2"):
        fetch(tmp_path)
    assert (path / "manifest.json").read_text() == '{"version": 2}'


@pytest.mark.slow
def test_two_starts_at_once_build_once_and_a_third_spares_their_draft(tmp_path):
    gate = tmp_path / "gate"
    with starting(tmp_path, gate) as first:
        builder_at_work(tmp_path)
        with starting(tmp_path, gate) as second:
            assert "waiting for another process" in second.stdout.readline()
            fetch(tmp_path, weights="second")
            gate.touch()
            assert [process.communicate()[0].split()[-1] for process in (first, second)] == ["fresh", "cached"]


@pytest.mark.slow
@pytest.mark.parametrize("next_weights", ["first", "second"])
def test_sigkill_mid_build_leaves_nothing_to_load(tmp_path, next_weights):
    with starting(tmp_path, tmp_path / "never") as server:
        builder = builder_at_work(tmp_path)
        server.kill()
    wait_for(lambda: has_ended(builder))
    with pytest.raises(CacheError, match="none was built"):
        fetch(tmp_path, may_build=False)
    entry, events = fetch(tmp_path, weights=next_weights)
    assert events == ["built"] and folders(tmp_path) == [entry.path]


@pytest.mark.parametrize(("fault", "message"), [("error", "unsupported layer"), ("crash", "the builder crashed")])
def test_a_failed_build_leaves_nothing(tmp_path, fault, message):
    with pytest.raises(BuildError, match=message):
        fetch(tmp_path, toy_spec(fault=fault))
    assert folders(tmp_path) == []


@pytest.mark.slow
def test_a_full_disk_is_the_caches_error_and_leaves_nothing(tmp_path):
    [line] = output_of(tmp_path, first="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))")
    assert line.startswith(f"CacheError: cannot store engines in {tmp_path}/engines: File too large")
    assert folders(tmp_path) == []
    assert fetch(tmp_path)[1] == ["built"]


def test_a_file_in_the_way_is_one_error(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(CacheError, match="Not a directory.*--cache-dir"):
        fetch(tmp_path / "cache")


@pytest.mark.slow
def test_an_unwritable_folder_is_one_error(public_folder):
    public_folder.chmod(0o555)
    [line] = output_of(public_folder, first=AS_ANOTHER_USER)
    assert line.startswith("CacheError: cannot store engines") and "Permission denied" in line


@pytest.mark.slow
def test_another_user_starts_from_a_read_only_cache(public_folder):
    assert output_of(public_folder, first="import os; os.umask(0o022)")[-1] == "fresh"
    for path in public_folder.rglob("*"):
        path.chmod(path.stat().st_mode & ~0o222)
    assert output_of(public_folder, first=AS_ANOTHER_USER) == ["cached"]
    next(public_folder.glob("engines/*/engine.bin")).chmod(0)
    [line] = output_of(public_folder, first=AS_ANOTHER_USER)
    assert line.startswith("CacheError: cannot read engines")  # which is not damage


def test_the_builder_yields_to_serving_and_is_replaced_after_a_large_build(tmp_path):
    with ExitStack() as stack:
        builder = Builder(stack, retire_after_bytes=100 * 2**20)

        def build(**more):
            builder.build("toy", toy_spec(**more), tmp_path)
            return int((tmp_path / "pid").read_text())

        first = build()
        assert os.getpriority(os.PRIO_PROCESS, first) >= min(os.getpriority(os.PRIO_PROCESS, 0) + 1, 19)
        assert Path(f"/proc/{first}/oom_score_adj").read_text().strip() == "1000"
        assert build(ballast=120 * 2**20) == first
        assert not psutil.pid_exists(first)
        assert build() != first


def test_a_large_export_has_ended_before_its_engine_is_compiled(tmp_path):
    with ExitStack() as stack:
        Builder(stack, retire_after_bytes=100 * 2**20).build("two_steps", toy_spec(ballast=120 * 2**20), tmp_path)
    exporter, compiler, exporter_was_alive = (tmp_path / "pids").read_text().split()
    assert exporter != compiler and exporter_was_alive == "False"
