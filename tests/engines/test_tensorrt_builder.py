"""What the real TensorRT builder must refuse, shown on graphs of a few nodes."""

from types import SimpleNamespace

import onnx
import pytest
import torch

from evenstep_engines.backends.base import TensorSpec
from evenstep_engines.backends.tensorrt.bindings import TensorRTError, find_bindings
from evenstep_engines.backends.tensorrt.builder import ENGINE_FILE, LOG_FILE, build_engine
from evenstep_engines.plan import Plan

NEEDS_EQUAL_SIZES = "n = Shape(other) a = Reshape(x, n) b = Add(a, other) c = ReduceSum(b) y = Add(x, c)"


def build(folder, nodes, *, other="n", other_size=None, dtype=torch.float32, names=("x", "other")):
    """Builds the `nodes` that give y from x[n] and other[`other`], where n is the capacity."""
    onnx_file = folder / "graph.onnx"
    text = f'<ir_version: 10, opset_import: ["": 20]> g (float[n] x, float[{other}] other) => (float[n] y) {{{nodes}}}'
    onnx.save(onnx.parser.parse_model(text), onnx_file)
    spec = SimpleNamespace(
        graph="prefill",
        plan=Plan(buckets=(32,), batched_up_to=0),
        inputs=lambda shape: {
            names[0]: TensorSpec((shape.capacity,), dtype),
            names[1]: TensorSpec((other_size or shape.capacity,), dtype),
        },
        outputs=lambda shape: {"y": TensorSpec((shape.capacity,), torch.float32)},
    )
    build_engine(find_bindings(), spec, onnx_file, folder)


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
