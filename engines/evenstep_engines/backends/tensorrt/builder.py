"""Turns an exported graph into an engine file that holds the plan's optimization profiles."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evenstep_engines.backends.base import GraphSpec, TensorSpec
from evenstep_engines.backends.tensorrt.bindings import Bindings, TensorRTError, torch_dtype

ENGINE_FILE = "engine.plan"
LOG_FILE = "build.log"

# TensorRT builds on after these, but the engine would ignore an input (a length, say) or fail at a profile's edge.
_FATAL_WARNING = re.compile(r"unused input|input tensor .* is unused|not self-consistent", re.IGNORECASE)


def build_engine(bindings: Bindings, spec: GraphSpec, onnx_file: Path, folder: Path) -> None:
    """Write the verbose log to `folder`, and the engine too unless the build fails."""
    fatal_warnings: list[str] = []
    with (folder / LOG_FILE).open("w", encoding="utf-8", buffering=1) as log:

        def record(severity: str, message: str) -> None:
            log.write(f"[{severity}] {message}\n")
            if severity == "WARNING" and _FATAL_WARNING.search(message):
                fatal_warnings.append(" ".join(message.split()))

        with bindings.logging_to(record):
            serialized = _compile(bindings, spec, onnx_file)
    if fatal_warnings:
        raise TensorRTError(f"TensorRT's {spec.graph} engine cannot be trusted: {fatal_warnings[0]}")
    (folder / ENGINE_FILE).write_bytes(serialized)


def _compile(bindings: Bindings, spec: GraphSpec, onnx_file: Path) -> Any:
    trt = bindings.trt
    builder = trt.Builder(bindings.logger)
    network = builder.create_network(0)  # always strongly typed: the precision is the ONNX file's
    parser = trt.OnnxParser(network, bindings.logger)  # owns the weights, so it must outlive the build
    if not parser.parse_from_file(str(onnx_file)):
        reason = parser.get_error(0).desc() if parser.num_errors else "no reason given"
        raise TensorRTError(f"TensorRT could not parse the {spec.graph} graph: {' '.join(reason.split())}")
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    for shape in spec.plan.shapes(spec.graph):
        _check_tensors(f"{shape} input", inputs, spec.inputs(shape))
        _check_tensors(f"{shape} output", outputs, spec.outputs(shape))

    config = builder.create_builder_config()
    config.max_aux_streams = 0  # auxiliary streams cost memory, and have changed actions on TensorRT 11.0
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # names each kernel in the log
    config.clear_flag(trt.BuilderFlag.TF32)  # what the graph keeps in float32 needs all of its bits
    if bindings.is_rtx:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or it may allocate during a capture
    for index, planned in enumerate(spec.plan.profiles(spec.graph)):
        profile = builder.create_optimization_profile()
        bounds = [spec.inputs(shape) for shape in (planned.min, planned.opt, planned.max)]
        for tensor in inputs:
            if -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *(trt.Dims(bound[tensor.name].shape) for bound in bounds))
        added = config.add_optimization_profile(profile)
        bindings.check(added == index, f"add the profile from {planned.min} to {planned.max}")

    serialized = builder.build_serialized_network(network, config)
    bindings.check(serialized is not None, f"build the {spec.graph} engine")
    return serialized


def _check_tensors(role: str, tensors: list[Any], wanted: Mapping[str, TensorSpec]) -> None:
    """The builder silently accepts unknown names in a profile, and the runner would bind memory of the wrong size."""
    if strays := {tensor.name for tensor in tensors} ^ set(wanted):
        raise TensorRTError(f"{role}s: the exported graph and its description disagree about {sorted(strays)}")
    for tensor in tensors:
        sizes, want = tuple(tensor.shape), wanted[tensor.name]
        fits = len(sizes) == len(want.shape) and all(a in (-1, b) for a, b in zip(sizes, want.shape, strict=True))
        if not fits or torch_dtype(tensor.dtype) != want.dtype:
            raise TensorRTError(
                f"{role} {tensor.name}: exported as {tensor.dtype.name} {sizes}, need {want.dtype} {want.shape}"
            )
