"""One part of `make gpu-check`. Results are saved as they come, so that running out of time keeps those so far."""

import json
import platform
import shutil
import signal
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from evenstep_engines.backends import cuda, get_backend
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.kernel_trials import time_kernels
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint, synthetic
from evenstep_policy.model import fp8
from evenstep_service.bench import requests
from evenstep_service.bench.kernels import floor
from evenstep_service.bench.server import serve
from evenstep_service.bench.timing import SEED
from evenstep_service.bench.workload import open_workload
from evenstep_service.config.source import PolicySource
from scripts.gpu_parts import pi05
from scripts.gpu_parts.report import CLIENTS, write
from scripts.gpu_parts.weights import CONFORMANCE, held, write_checkpoint

SMALL = {"resolution": "128x96", "image_height": 96, "image_width": 128}
LIBERO = {
    "resolution": "256", "image_height": 256, "image_width": 512, "action_chunk_size": 16, "history_length": 0,
    "use_state": False, "num_steps": 30, "guidance": 1.0,
}  # fmt: skip
# The default plan's shapes for one robot with a short prompt. The others would only lengthen the start.
ONE_ROBOT = {"max_rows": 2, "prompt_buckets": (32, 192, 256)}
PRUNED = {"keep_tokens": 0.54}
SERVERS: dict[str, dict[str, Any]] = {
    "torch": {},
    "restart": {},
    "fp8": {"precision": "fp8"},
    "pruned": ONE_ROBOT | PRUNED,
    "libero": ONE_ROBOT,
    "nano": ONE_ROBOT,
    "pruned-fp8": ONE_ROBOT | PRUNED | {"precision": "fp8"},
    "tensorrt": {"backend": "tensorrt"},
    "onnxruntime": ONE_ROBOT | {"backend": "onnxruntime", "precision": "fp32"},
}


class Part:
    def __init__(self, name: str, output: Path) -> None:
        self.name, self.output, self.results = name, output, dict[str, Any]()
        self.job = json.loads((output.parent / "job.json").read_bytes())
        self.repeats = 2 if self.job["rehearse"] else 24
        self.is_tiny = self.job["rehearse"] and not self.job["layers"]

    def save(self, **results: Any) -> None:
        self.results |= results
        write(self.output, self.results)

    def machine(self) -> None:
        gpu, unfit = cuda.gpu_name() if cuda.compute_capability() else None, None
        if gpu is None:
            unfit = f"torch {torch.__version__} sees no CUDA GPU"
        elif torch.ones(3, device="cuda").sum().item() != 3:
            unfit = f"{gpu} computes nothing"
        versions = {"driver": cuda.driver_version(), "torch": torch.__version__, "python": platform.python_version()}
        self.save(found={"gpu": gpu, "unfit": unfit, **versions})

    def server(self) -> None:
        """Starts a real one, and times requests through gRPC."""
        options = SERVERS[self.name]
        if reason := self._reason_to_skip(options):
            return self.save(status="skipped", reason=reason)
        is_cold = not (Path(self.job["cache"]) / "verdicts").exists()
        if self.name == "restart" and is_cold:
            sys.exit("no earlier start got through the parity gate")
        source = self._source(options)
        workload = open_workload(source, None).for_cosmos3(self.name)
        with serve(source) as served:
            self.save(policy=served.policy, startup=served.startup, cold=is_cold)
            self.save(actions=served.infer(workload.request(), seed=SEED).reply["actions"].tolist())
            if self.name != "restart":
                self.save(latency=requests.latency(served, workload, self.repeats))
            if self.name in ("torch", "fp8", "tensorrt"):
                self.save(throughput=requests.throughput(served, workload, 2 * self.repeats, CLIENTS))
                self.save(prompts=requests.prompts(served, workload))
            self.save(memory=served.memory(), recompiles=served.recompiles())
        if self.results["recompiles"]:
            sys.exit(f"{self.results['recompiles']} recompiles after warm-up")

    def pi05(self) -> None:
        """Times π0.5 through gRPC, with a state and a task that change."""
        options = EngineOptions("torch", self.job["precision"], Path(self.job["cache"]))
        if self.is_tiny:
            folder, options = pi05.TINY, replace(options, max_rows=1)
        else:
            folder = pi05.write_folder(self.output.with_name("pi05"), pi05.sized(self.job["layers"]))
        source = PolicySource(str(folder), None, pi05.SETTINGS | {"robot": pi05.ROBOT}, options)
        workload = replace(open_workload(source, None), observations=pi05.observations(9))
        with serve(source) as served:
            self.save(policy=served.policy, startup=served.startup)
            self.save(latency=requests.latency(served, workload, self.repeats))
            self.save(throughput=requests.throughput(served, workload, 2 * self.repeats, CLIENTS))
            self.save(memory=served.memory(), recompiles=served.recompiles())
        if self.results["recompiles"]:
            sys.exit(f"{self.results['recompiles']} recompiles after warm-up")

    @torch.no_grad()
    def float32(self) -> None:
        """The answer that the servers' actions are compared with."""
        source = self._source(ONE_ROBOT | {"backend": "torch-uncompiled", "precision": "fp32", "kernels": "auto"})
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # convolutions use TF32 by default
            policy = load_policy(source.checkpoint, source.settings, source.options, warm=False).policy
            self.save(actions=policy.infer(open_workload(source, None).observations[0], SEED).actions.tolist())

    @torch.no_grad()
    def kernels(self) -> None:
        """A pass beside its floor, a request's time by kernel, and the timings by which a first start chooses."""
        source = self._source({})
        workload = open_workload(source, None).for_cosmos3(self.name)
        loaded = load_policy(source.checkpoint, source.settings, source.options)
        self.save(floor=floor(loaded, workload, self.repeats))
        on_gpu = loaded.graphs.device.type == "cuda"
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            for seed in range(self.repeats):
                loaded.policy.infer(workload.observations[0], seed)
        microseconds = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        by_kernel = [
            {"name": each.key, "calls": each.count / self.repeats, "seconds": total / 1e6 / self.repeats}
            for each in profiler.key_averages()
            if (total := getattr(each, microseconds))
        ]
        self.save(by_kernel=sorted(by_kernel, key=lambda each: -each["seconds"]))
        self.save(trials=list(map(asdict, time_kernels(loaded.graphs.specs["denoise"], get_backend("torch")))))

    def _reason_to_skip(self, options: dict[str, Any]) -> str | None:
        """Torch is never skipped: where it cannot run, the check has failed."""
        capability = cuda.compute_capability()
        if options.get("precision") == "fp8" and capability and capability < fp8.FIRST_CAPABILITY:
            return f"{cuda.gpu_name()} has no FP8"
        try:
            return get_backend(options["backend"]).unavailable() if "backend" in options else None
        except ImportError as error:
            return str(error)

    def _source(self, changes: dict[str, Any]) -> PolicySource:
        options = EngineOptions("torch", self.job["precision"], Path(self.job["cache"]), kernels=self.job["kernels"])
        options = replace(options, **changes)
        if self.is_tiny:
            options = replace(options, max_rows=2, prompt_buckets=(256,))
        if options.precision == "fp8":
            options = replace(options, calibration=self._calibration())
        settings = LIBERO if self.name == "libero" else SMALL if self.is_tiny else {}
        return PolicySource(self._checkpoint(), None, settings, options)

    def _checkpoint(self) -> Cosmos3Checkpoint | str:
        """Edge is written once for all parts, since a start reads and hashes files. Nano's would be 30 GB."""
        family = "nano" if self.name == "nano" else "edge"
        shape = synthetic.synthetic_checkpoint(family, self.job["layers"])
        shape = synthetic.tiny_checkpoint() if self.is_tiny else shape
        if family == "nano":
            return held(shape)
        if not (folder := self.output.with_name(family)).exists():
            write_checkpoint(shape, folder)
        return str(folder)

    def _calibration(self) -> Path:
        """Another image, task and pose than those that are timed."""
        (folder := self.output.with_name("calibration")).mkdir(exist_ok=True)
        shutil.copy(CONFORMANCE / "images/scene.png", folder)
        parts = {"image": "scene.png", "joint_position": [0.5] * 7, "gripper_position": 1.0}
        observation = {f"observation/{name}": value for name, value in parts.items()}
        write(folder / "scene.json", observation | {"prompt": "Wipe the table"})
        return folder


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    part = Part(sys.argv[1], Path(sys.argv[2]))
    getattr(part, part.name, part.server)()
