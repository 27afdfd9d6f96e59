"""The CPU time of a π0.5 request in LeRobot's own policy over ours, at the published widths, in float32.

Both get the same folder, two 640x480 cameras and the same noise, and take turns. A request runs from pixels to actions.
The folder has a third camera slot, which is empty, as in a fine-tune of the base model on two cameras.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_service.bench.timing import take_turns
from scripts.gpu_parts.pi05 import SETTINGS, observations, sized, write_folder

VOCABULARY = 1024  # a lookup costs the same in any table, and the real one takes 2 GB
TOLERANCE = 5e-5  # relative L2, as for the conformance cases
SEED = 0


def compare(folder, arguments):
    (observation,) = observations(1)
    frame = {f"observation.images.{name}": view for name, view in observation.images.items()}
    np.savez(folder / "observation.npz", **frame, **{"observation.state": np.float32(observation.state["state"][0])})
    script = Path(__file__).with_name("pi05_in_lerobot.py")
    command = [arguments.lerobot_python, "-P", script, folder, str(arguments.layers), str(arguments.threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        policy = load_policy(folder, SETTINGS, EngineOptions("torch", "fp32"), warm=False).policy
        torch.set_num_threads(arguments.threads)

        def ours():
            started = time.process_time()
            actions = policy.infer(observation, SEED).actions
            return time.process_time() - started, actions

        def lerobot():
            print(json.dumps([observation.prompt, SEED]), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise SystemExit("LeRobot's process ended; its error is above")
            return json.loads(line)

        (_, actions), (_, theirs) = ours(), lerobot()  # which also pages the weights in
        print(f"relative error: {(error := np.linalg.norm(actions - theirs) / np.linalg.norm(theirs)):.1e}", flush=True)
        if not error <= TOLERANCE:
            raise SystemExit("the actions differ, so the times would mislead")
        costs = take_turns({"ours": ours, "lerobot": lerobot}, arguments.rounds)
    return {name: [seconds for seconds, _ in each] for name, each in costs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lerobot-python", default=".venv-lerobot/bin/python")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    with TemporaryDirectory(prefix="evenstep-pi05-") as name:
        seconds = compare(write_folder(Path(name, "policy"), sized(arguments.layers, VOCABULARY)), arguments)
    for name, each in seconds.items():
        print(f"{name}: {', '.join(f'{one:.2f}' for one in each)} s")
    print(f"LeRobot's over ours: {median(seconds['lerobot']) / median(seconds['ours']):.2f}")


if __name__ == "__main__":
    main()
