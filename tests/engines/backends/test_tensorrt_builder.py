"""What the real TensorRT builder must refuse, shown on graphs of a few nodes."""

import errno
from types import SimpleNamespace

import onnx
import pytest
import torch

from evenstep_engines.backends.tensorrt.bindings import TensorRTError, find_bindings
from evenstep_engines.backends.tensorrt.builder import ENGINE_FILE, LOG_FILE, build_engine
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.store import read_kernel_cache, write_kernel_cache
from evenstep_policy.graphs import TensorSpec

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorrt_rtx")]

NEEDS_EQUAL_SIZES = "n = Shape(other) a = Reshape(x, n) b = Add(a, other) c = ReduceSum(b) y = Add(x, c)"


def build(folder, nodes, *, other="n", other_size=None, dtype=torch.float32, names=("x", "other"), timings=None):
    """Builds the `nodes` that give y from x[n] and other[`other`], where n is the capacity."""
    onnx_file = folder / "graph.onnx"
    text = f'<ir_version: 10, opset_import: ["": 20]> g (float[n] x, float[{other}] other) => (float[n] y) {{{nodes}}}'
    onnx.save(onnx.parser.parse_model(text), onnx_file)
    spec = SimpleNamespace(
        graph="prefill",
        name="prefill",
        kernels=(),
        plan=Cosmos3Plan(buckets=(32,), batched_up_to=0),
        inputs=lambda shape: {
            names[0]: TensorSpec((shape.capacity,), dtype),
            names[1]: TensorSpec((other_size or shape.capacity,), dtype),
        },
        outputs=lambda shape: {"y": TensorSpec((shape.capacity,), torch.float32)},
    )
    build_engine(find_bindings(), spec, onnx_file, folder, timings=timings)


def test_a_sound_graph_builds_and_each_build_has_its_own_log(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        build(tmp_path / name, "y = Add(x, other)")
        assert (tmp_path / name / ENGINE_FILE).stat().st_size > 0
        assert "Total Activation Memory" in (tmp_path / name / LOG_FILE).read_text()


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ("y = Relu(x)", {}, "cannot be trusted: .*[Uu]nused"),
        (NEEDS_EQUAL_SIZES, {"other": "m", "other_size": 32}, "cannot be trusted: .*not self-consistent"),
        ("y = Add(x, other)", {"other": "m", "other_size": 7}, "could not build the prefill engine: ."),
        ("y = Det(x)", {}, "could not parse the prefill graph: ."),
        ("y = Add(x, other)", {"names": ("x", "misspelt")}, r"disagree about \['misspelt', 'other'\]"),
        ("y = Add(x, other)", {"dtype": torch.bfloat16}, "input x: exported as FLOAT"),
        ("y = Add(x, other)", {"other": 1}, r"input other: exported as FLOAT \(1,\), need torch.float32 \(32,\)"),
    ],
)
def test_a_doubtful_graph_leaves_a_log_and_no_engine(tmp_path, nodes, options, message):
    with pytest.raises(TensorRTError, match=message):
        build(tmp_path, nodes, **options)
    assert (tmp_path / LOG_FILE).read_text()
    assert not (tmp_path / ENGINE_FILE).exists()


def test_what_the_bindings_raise_is_one_error(tmp_path, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Shape provided for min is inconsistent with other shapes.")

    monkeypatch.setattr(find_bindings().trt.IOptimizationProfile, "set_shape", fail)
    with pytest.raises(TensorRTError, match="could not build the prefill engine: RuntimeError: Shape provided"):
        build(tmp_path, "y = Add(x, other)")


def test_a_disk_that_fills_under_the_engine_is_not_swallowed(tmp_path):
    (tmp_path / ENGINE_FILE).symlink_to("/dev/full")
    with pytest.raises(TensorRTError) as raised:
        build(tmp_path, "y = Add(x, other)")
    assert raised.value.__cause__.errno == errno.ENOSPC
    assert not (tmp_path / ENGINE_FILE).exists()


def test_timings_pass_from_build_to_build_and_rejected_ones_are_replaced(tmp_path, monkeypatch):
    """TensorRT-RTX times nothing, so the two calls of TensorRT 11 are stood in for."""
    config, timings = find_bindings().trt.IBuilderConfig, tmp_path / "timings" / "cache"

    def create(self, serialized_timing_cache):
        return SimpleNamespace(stored=serialized_timing_cache, serialize=lambda: serialized_timing_cache + b"+")

    monkeypatch.setattr(config, "create_timing_cache", create)
    monkeypatch.setattr(config, "set_timing_cache", lambda self, cache, ignore_mismatch: cache.stored != b"foreign")
    for before, after in ((None, b"+"), (None, b"++"), (b"foreign", b"+")):
        if before:
            write_kernel_cache(timings, before)
        build(tmp_path, "y = Add(x, other)", timings=timings)
        assert read_kernel_cache(timings) == after
