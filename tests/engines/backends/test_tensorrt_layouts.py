"""What the real TensorRT-RTX builder makes of the token-major block. Its log is the evidence."""

import math
import re
from dataclasses import replace

import pytest

from evenstep_engines.backends.tensorrt import BACKEND
from evenstep_engines.backends.tensorrt.builder import ENGINE_FILE, LOG_FILE
from evenstep_policy.cosmos3.checkpoint.synthetic import tiny_checkpoint
from evenstep_policy.cosmos3.model.quantised import layer_paths
from tests.support.edge_layer import MB, edge_spec

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("tensorrt_rtx")]

BYTES = {"Float": 4, "BFloat16": 2, "Int32": 4, "Int64": 8, "Bool": 1}


def logged_kernels(spec, folder):
    BACKEND.build(spec, folder)
    (folder / ENGINE_FILE).unlink()
    return re.findall(r"^Name: (\S+), LayerType: (\w+), (.*), Outputs: (.*)", (folder / LOG_FILE).read_text(), re.M)


def megabytes(tensors):
    found = re.findall(r"Dimensions: \[([\d,]*)\].*?Datatype: (\w+)", tensors)
    return sum(math.prod(map(int, re.findall(r"\d+", sizes))) * BYTES[kind] for sizes, kind in found) / MB


def test_an_edge_layer_moves_at_most_190_mb_outside_products_and_attention(tmp_path):
    kernels = logged_kernels(edge_spec(("lengths",), layers=2), tmp_path)
    first, second = (index for index, (name, *_) in enumerate(kernels) if "mha" in name)
    assert "Int32" in kernels[second][2]  # the lengths have reached it
    listed = moved = 0
    for name, kind, inputs, outputs in kernels[first + 1 : second]:  # from one attention to the next is a whole layer
        if kind == "kgen":
            read, written = megabytes(inputs), megabytes(outputs)
            # The log lists all of QKV for the kernel that copies V out of it, and a copy reads only what it writes.
            is_copy = re.fullmatch(r"__myl_(Move|Resh|Tran|Slic|Conc)+_myl.*", name)
            listed, moved = listed + read + written, moved + written + (min(read, written) if is_copy else read)
    print(f"{moved:.0f} MB moved, {listed:.0f} MB listed")
    assert 100 < moved <= 190 and listed <= 200


def test_folded_fp8_attention_builds_as_one_kernel(tmp_path):
    spec = edge_spec(("folded", "fp8-attention"))
    tiny = tiny_checkpoint()
    tiny = replace(tiny, config=replace(tiny.config, num_hidden_layers=1))
    spec = replace(spec, checkpoint=tiny, scales=dict.fromkeys(layer_paths(1), 1.0))
    (inputs,) = (inputs for name, _, inputs, _ in logged_kernels(spec, tmp_path) if "mha" in name)
    assert inputs.count("FP8") >= 3 and "Int32" in inputs
