"""Every call that needs a CUDA device. Backends reach the GPU only through `CudaDevice`."""

import ctypes
import re
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

import torch

from evenstep_policy.graphs import Shape

FIRST_WITH_BFLOAT16 = (8, 0)
_MOST_TIMED_CALLS = 16  # kept for a reader who may never come
# torch keeps a cuBLAS workspace of up to 33 MiB for every stream that it has ever used, so a reload takes an old one.
_spare_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class _Specialisations(threading.local):
    """Counts Triton's compiles and captures of graphs. Each thread has its own, as another may be loading."""

    count = 0

    def add(self) -> None:
        self.count += 1


specialisations = _Specialisations()


def compute_capability() -> tuple[int, int] | None:
    """Returns that of the GPU that `CudaDevice` would use, or None when torch sees none."""
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else None


def gpu_name() -> str:
    major, minor = torch.cuda.get_device_capability()
    return f"{torch.cuda.get_device_name()} (SM{major}{minor})"


def driver_version() -> str | None:
    """The kernel module's version where Linux shows it, and otherwise the newest CUDA that the driver runs."""
    if not torch.cuda.is_available():
        return None
    with suppress(OSError):
        if found := re.search(r"\s(\d+\.[\d.]+)\s", Path("/proc/driver/nvidia/version").read_text()):
            return found[1]
    return "CUDA {}.{}".format(*newest) if (newest := driver_cuda()) else "unknown"  # WSL has no such file


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs; None where there is no driver."""
    with suppress(OSError):
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        return version.value // 1000, version.value % 1000 // 10
    return None


def shares_host_memory() -> bool:
    """Says whether the GPU has no memory of its own, as on a Jetson."""
    return bool(torch.cuda.get_device_properties().is_integrated)


def unclaimed_bytes(device: torch.device) -> int:
    """What new work can have while graphs are loaded. Their pools, and blocks that are partly used, are not free."""
    idle = (
        segment["total_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index and not segment["active_size"] and not any(segment["segment_pool_id"])
    )
    return torch.cuda.mem_get_info(device)[0] + sum(idle)


def is_lost() -> bool:
    """Says whether the GPU is past use: after an illegal address, say, every later call in the process fails too."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
    except RuntimeError:
        return True
    return False


@contextmanager
def selected(device: torch.device) -> Iterator[None]:
    """Makes a GPU the calling thread's current one, which is where engines are loaded and where they launch."""
    with torch.cuda.device(device.index) if device.type == "cuda" else nullcontext():
        yield


@contextmanager
def loading(on_gpu: bool = True) -> Iterator[None]:
    """Queues the block's GPU work on the loader's stream, so that requests do not wait behind gigabytes of uploads."""
    if not on_gpu or not torch.cuda.is_available():
        yield
        return
    with torch.cuda.stream(stream := _loader_stream(torch.cuda.current_device())):
        yield
    stream.synchronize()


@cache
def _loader_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


@contextmanager
def page_locked(tensor: torch.Tensor) -> Iterator[None]:
    """Pins a tensor in place. Torch's own pinned memory comes in powers of two, which wastes gigabytes on a tower."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)))
    try:
        yield
    finally:
        runtime.cudaHostUnregister(tensor.data_ptr())


class CallTimer:
    """Times calls on the GPU itself, without waiting for it. The host's clock says little: it runs ahead."""

    def __init__(self) -> None:
        self._calls: deque[tuple[Shape, torch.cuda.Event, torch.cuda.Event]] = deque(maxlen=_MOST_TIMED_CALLS)
        # Used in turn, because making an event costs more than recording it. A pair returns once its call is forgotten.
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_MOST_TIMED_CALLS + 1)]
        self._events = deque(pairs)

    @contextmanager
    def timing(self, shape: Shape) -> Iterator[None]:
        """Times the block, whose work must be ordered with the current stream."""
        start, end = self._events[0]
        start.record(stream := torch.cuda.current_stream(torch.cuda.current_device()))
        yield
        end.record(stream)
        self._events.rotate()
        self._calls.append((shape, start, end))

    def take_finished(self) -> list[tuple[Shape, float]]:
        """Returns the calls that have finished, with their seconds, and forgets them."""
        finished = []
        while self._calls and self._calls[0][2].query():
            shape, start, end = self._calls.popleft()
            finished.append((shape, start.elapsed_time(end) / 1000))
        return finished

    def unfinished(self) -> list[Shape]:
        """The running call, then those behind it."""
        return [shape for shape, _, end in self._calls if not end.query()]


class CudaDevice:
    """The current GPU and one stream on it. Any thread may use it, one at a time."""

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        spare = _spare_streams[self.device]
        # Not the default stream, which cannot be captured and makes TensorRT add synchronisations.
        self._stream = spare.pop() if spare else torch.cuda.Stream(self.device)
        self._return_stream = weakref.finalize(self, spare.append, self._stream)
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._handover = torch.cuda.Event()  # a wait is for the latest record before it, so one event serves all
        self._previous_call: torch.cuda.Event | None = None

    @property
    def stream_handle(self) -> int:
        return int(self._stream.cuda_stream)

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """Queue the block's work after what the caller has queued, and before what it queues next.

        The host does not wait. Ordering both ways also lets either stream free a tensor that the other has used.
        """
        # `wait_stream` and `torch.cuda.stream` do the same, at several times the cost to the host.
        callers = torch.cuda.current_stream(self.device.index)
        self._stream.wait_event(callers.record_event(self._handover))
        torch.cuda.set_stream(self._stream)
        try:
            yield
        finally:
            torch.cuda.set_stream(callers)
            callers.wait_event(self._stream.record_event(self._handover))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised memory, aligned to 512 bytes by torch's allocator."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous copy on the device. The host does not wait for queued work, and may reuse `tensor` at once."""
        # torch keeps a pinned block out of circulation until the copy that reads it has finished.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        with self.on_stream():
            return pinned.to(self.device, non_blocking=True)

    def capture(self, launch: Callable[[], object]) -> Callable[[], None]:
        """Record what `launch` queues, without running it. Call the result inside `on_stream` to run it.

        Graphs share the memory that they allocate, so copy one graph's results out before replaying another.
        """
        specialisations.add()
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call from any other thread would spoil the capture.
        recording = torch.cuda.graph(graph, self._graph_pool, self._stream, capture_error_mode="thread_local")
        try:
            with recording:
                launch()
        except BaseException:
            self._return_stream.detach()  # the backend that takes over should inherit nothing from this failure
            # After a spoiled capture torch's allocator takes it to be still going on, and never frees a block again.
            with suppress(Exception):  # it may have ended it itself
                torch._C._cuda_endAllocateToPool(self.device.index, self._graph_pool)
            # So does its generator, which then refuses to draw.
            with suppress(Exception):  # the first error is the one to report
                generator = torch.cuda.default_generators[self.device.index]
                generator.graphsafe_set_state(generator.clone_state())
            raise
        return graph.replay

    def throttle(self) -> None:
        """Before queueing a call, wait for the one before last.

        One call stays queued so that the GPU never idles, while the host cannot run so far ahead that cancelling or
        reordering work would come too late.
        """
        before_last, self._previous_call = self._previous_call, self._stream.record_event()
        if before_last is not None:
            before_last.synchronize()

    def synchronize(self) -> None:
        """Wait for this stream and the caller's."""
        self._stream.synchronize()
        torch.cuda.current_stream(self.device).synchronize()

    def release_memory(self) -> None:
        """Hand what torch has freed back to the driver, where TensorRT and other processes can have it."""
        torch.cuda.empty_cache()
