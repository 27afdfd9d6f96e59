"""Turns an exported graph into an engine file that holds the plan's optimization profiles."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from evenstep_engines.backends.tensorrt.bindings import Bindings, TensorRTError, torch_dtype
from evenstep_engines.backends.tensorrt.layouts import round_attention_weights
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.kernel_names import FP8_ATTENTION
from evenstep_engines.store import read_kernel_cache, write_kernel_cache
from evenstep_policy.graphs import TensorSpec

ENGINE_FILE = "engine.plan"
LOG_FILE = "build.log"
MIN_WORKSPACE_BYTES = 4 * 2**30

# TensorRT builds on after these, but the engine would ignore an input (a length, say) or fail at a profile's edge.
_FATAL_WARNING = re.compile(r"unused input|input tensor .* is unused|not self-consistent", re.IGNORECASE)


def build_engine(
    bindings: Bindings,
    spec: GraphSpec,
    onnx_file: Path,
    folder: Path,
    workspace_bytes: int = MIN_WORKSPACE_BYTES,
    timings: Path | None = None,
) -> None:
    """Write the verbose log to `folder`, and the engine too unless the build fails. `timings` is a timing cache."""
    fatal_warnings: list[str] = []
    with (folder / LOG_FILE).open("w", encoding="utf-8", buffering=1) as log, ExitStack() as on_failure:

        def record(severity: str, message: str) -> None:
            log.write(f"[{severity}] {message}\n")
            if severity == "WARNING" and _FATAL_WARNING.search(message):
                fatal_warnings.append(" ".join(message.split()))

        on_failure.callback((folder / ENGINE_FILE).unlink, missing_ok=True)
        with (
            bindings.logging_to(record),
            bindings.attempting(f"build the {spec.graph} engine"),
            (folder / ENGINE_FILE).open("wb") as engine,
        ):
            _compile(bindings, spec, onnx_file, engine, workspace_bytes, timings)
        if fatal_warnings:
            raise TensorRTError(f"TensorRT's {spec.graph} engine cannot be trusted: {fatal_warnings[0]}")
        on_failure.pop_all()


def _compile(
    bindings: Bindings, spec: GraphSpec, onnx_file: Path, engine: IO[bytes], workspace_bytes: int, timings: Path | None
) -> None:
    trt = bindings.trt
    builder = trt.Builder(bindings.logger)
    network = builder.create_network(0)  # always strongly typed: the precision is the ONNX file's
    parser = trt.OnnxParser(network, bindings.logger)  # owns the weights, so it must outlive the build
    if not parser.parse_from_file(str(onnx_file)):
        reason = parser.get_error(0).desc() if parser.num_errors else "no reason given"
        raise TensorRTError(f"TensorRT could not parse the {spec.graph} graph: {' '.join(reason.split())}")
    if FP8_ATTENTION in spec.kernels:
        round_attention_weights(trt, network)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    for shape in spec.plan.shapes(spec.name):
        _check_tensors(f"{shape} input", inputs, spec.inputs(shape))
        _check_tensors(f"{shape} output", outputs, spec.outputs(shape))

    config = builder.create_builder_config()
    config.max_aux_streams = 0  # auxiliary streams cost memory, and have changed actions on TensorRT 11.0
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # names each kernel in the log
    config.clear_flag(trt.BuilderFlag.TF32)  # what the graph keeps in float32 needs all of its bits
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)  # the default is the whole GPU
    if bindings.is_rtx:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or it may allocate during a capture
    for index, planned in enumerate(spec.plan.profiles(spec.name)):
        profile = builder.create_optimization_profile()
        bounds = [spec.inputs(shape) for shape in (planned.min, planned.opt, planned.max)]
        for tensor in inputs:
            if -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *(trt.Dims(bound[tensor.name].shape) for bound in bounds))
        added = config.add_optimization_profile(profile)
        bindings.check(added == index, f"add the profile from {planned.min} to {planned.max}")

    timing_cache = None if timings is None else _attach_timing_cache(bindings, config, timings)
    writer = _stream_writer(trt, engine)
    built = builder.build_serialized_network_to_stream(network, config, writer)
    if writer.error is not None:
        raise writer.error
    bindings.check(built, f"build the {spec.graph} engine")
    if timings is not None and timing_cache is not None and (serialized := timing_cache.serialize()) is not None:
        write_kernel_cache(timings, bytes(serialized))


def _attach_timing_cache(bindings: Bindings, config: Any, path: Path) -> Any:
    """The stored one or, if TensorRT rejects that, an empty one."""
    for stored in (read_kernel_cache(path), b""):
        cache = config.create_timing_cache(stored)
        attached = cache is not None and config.set_timing_cache(cache, ignore_mismatch=False)
        bindings.forget_error()
        if attached:
            return cache
    return None


def _stream_writer(trt: Any, file: IO[bytes]) -> Any:
    """Takes the engine in pieces, which saves holding one more copy of the weights."""

    class Writer(trt.IStreamWriter):  # type: ignore[misc]
        error: OSError | None = None

        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as error:  # the bindings would print it and carry on
                self.error = error
                return 0

    return Writer()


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
