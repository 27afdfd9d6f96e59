"""How often the parity gate is right about trained weights: `python -m benchmarks.gate_rates`.

A seed draws the gate's probes, images and noise anew. The weights stay the same.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from evenstep_engines.backends import get_backend
from evenstep_engines.build_spec import make_build_spec
from evenstep_engines.cosmos3 import calibration, family
from evenstep_engines.cosmos3.family import Cosmos3Family
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_engines.family import Calibration
from evenstep_engines.observer import Observer, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity import compare, gate, probes
from evenstep_policy.graphs import Shape
from evenstep_policy.observation import Observation
from tests.support import sabotage, trained

PRECISIONS = ("bf16", "fp8")
# 8 video tokens and 5 of actions, in two steps of which the first is guided.
SETTINGS = {"resolution": "64x64", "image_height": 64, "image_width": 64, "action_chunk_size": 4}
SETTINGS |= {"num_steps": 2, "guidance_interval": (960, 1001)}
ONE_SHAPE = Shape("denoise", 1, 8)


class SmallPlan(Cosmos3Plan):
    """Both routes, batches, and a one-token last chunk, with prompts of at most 16 tokens."""

    def _route_ends(self):
        return []


PLAN = SmallPlan(buckets=(8, 16), max_rows=2, batched_up_to=8, prefill_chunk=8)


def in_prefill(shape):
    return shape.graph == "prefill"


def in_one_shape(shape):
    return shape == ONE_SHAPE


FAULTS = {
    "mask ignored": partial(sabotage.Sabotaged, fault=sabotage.mask_ignored),
    "length one short": partial(sabotage.Sabotaged, fault=sabotage.length_one_short),
    "length one long": partial(sabotage.Sabotaged, fault=sabotage.length_one_long),
    "first row's length for all": partial(sabotage.Sabotaged, fault=sabotage.first_rows_length_for_all),
    "NaN": partial(sabotage.Sabotaged, fault=sabotage.nan),
    "prefill length one short": partial(sabotage.Sabotaged, fault=sabotage.length_one_short, where=in_prefill),
    "prefill length one long": partial(sabotage.Sabotaged, fault=sabotage.length_one_long, where=in_prefill),
    "prefill NaN": partial(sabotage.Sabotaged, fault=sabotage.nan, where=in_prefill),
    "spoiled by preparing": sabotage.SpoiledByPreparing,
    "spoiled by running": partial(sabotage.SpoiledByRunning, culprit=Shape("prefill", 1, 16), victim=ONE_SHAPE),
    "one shape 30% too large": partial(sabotage.Miscomputing, fault=sabotage.too_large, where=in_one_shape),
    "one shape 30% too small": partial(sabotage.Miscomputing, fault=sabotage.too_small, where=in_one_shape),
    "one shape with 30% noise": partial(sabotage.Miscomputing, fault=sabotage.noisy, where=in_one_shape),
}


class Remembering:
    """Most of a faulty engine's calls are a sound one's, so each is computed once."""

    def __init__(self, engine):
        self._engine, self._results = engine, {}

    def run(self, shape, feed):
        key = shape, hash(tuple(feed[name].float().numpy().tobytes() for name in sorted(feed)))
        if key not in self._results:
            self._results[key] = self._engine.run(shape, feed)
        return self._results[key]

    def __getattr__(self, name):
        return getattr(self._engine, name)


class Study:
    """One precision. Use it inside `surroundings`."""

    def __init__(self, checkpoint, precision, folder):
        settings, backend = checkpoint.resolve_settings(SETTINGS), get_backend("torch")
        options, scales = EngineOptions("torch", "bf16", folder), None
        if precision == "fp8":
            scales = calibration.find_scales(
                checkpoint, settings, options, backend, Calibration(_observations(), Observer(), run_here)
            )
        build = make_build_spec(Cosmos3Family(checkpoint, settings), options, backend, scales)
        self.build = replace(build, specs=[replace(spec, plan=PLAN) for spec in build.specs])
        self.engine = trained.SplitProductEngine(self.build.specs)

    def sound(self, seed):
        """The whole gate's checks of a correct engine."""
        with patch.object(probes, "SEED", seed):
            verdicts = gate.judge(self.build, self.engine, [], Observer(), run_here, again=True)
        return [check for verdict in verdicts.values() for check in verdict.checks]

    def faulty(self, seed):
        """Each fault's checks. Whole requests are left out, so a fault counts as caught only if the probes catch it."""
        specs = self.build.specs[1:]  # the encoder has random weights, and none of the faults
        engine, make, made = Remembering(self.engine), compare._probes, {}

        def remembered(spec, keys, *rest):
            if missing := [key for key in keys if (spec.graph, key) not in made]:
                made.update({(spec.graph, key): probe for key, probe in make(spec, missing, *rest).items()})
            return {key: made[spec.graph, key] for key in keys}

        engines = {name: fault(engine) for name, fault in FAULTS.items()} | {"stale weights": self._stale}
        with patch.object(probes, "SEED", seed), patch.object(compare, "_probes", remembered):
            verdicts = {
                name: compare.compare_graphs(each, specs, Observer(), run_here) for name, each in engines.items()
            }
        return {name: [check for each in found.values() for check in each.checks] for name, found in verdicts.items()}

    @cached_property
    def _stale(self):
        stale = replace(
            self.build.family.checkpoint, transformer=sabotage.Drifted(self.build.family.checkpoint.transformer)
        )
        return trained.SplitProductEngine([replace(spec, checkpoint=stale) for spec in self.build.specs[1:]])


@contextmanager
def surroundings():
    tokenizer = cache(lambda: trained.ShortTokenizer(PLAN.buckets[-1]))
    with ExitStack() as stack:
        stack.enter_context(trained.emulated_products())
        for module in (family, calibration):
            stack.enter_context(patch.object(module, "load_tokenizer", lambda checkpoint: tokenizer()))
        yield


def _observations():
    random = np.random.default_rng(0)
    return [
        Observation(
            prompt,
            random.integers(256, size=(64, 64, 3), dtype=np.uint8),
            state={"joint_position": random.uniform(-2, 2, (1, 7)), "gripper_position": random.uniform(0, 1, (1, 1))},
        )
        for prompt in ("Pick up the red block.", "Push the bowl to the left, then close the lid.")
    ]


def report(study, precision, flags):
    shares = defaultdict(list)  # by engine: for each seed, the largest error as a share of its limit
    for index in range(max(flags.seeds, flags.fault_seeds)):
        seed = flags.first_seed + index
        outcomes = {"correct engine": study.sound(seed)} if index < flags.seeds else {}
        outcomes |= study.faulty(seed) if index < flags.fault_seeds else {}
        for name, checks in outcomes.items():
            shares[name].append(max(check.error / check.limit for check in checks))
            if flags.save:
                record = {"precision": precision, "seed": seed, "engine": name, "checks": list(map(asdict, checks))}
                with flags.save.open("a") as file:
                    print(json.dumps(record), file=file)
    for name, each in shares.items():
        spread = f"worst check at {min(each):.2f} to {max(each):.2f} of its limit"
        print(f"{precision}, {name}: passed {sum(share <= 1 for share in each)} of {len(each)}; {spread}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--precision", choices=PRECISIONS, nargs="+", default=PRECISIONS)
    parser.add_argument("--first-seed", type=int, default=1000, help="the limits were chosen on seeds below 1000")
    parser.add_argument("--seeds", type=int, default=50, help="for the correct engine")
    parser.add_argument("--fault-seeds", type=int, default=5, help="for each fault")
    parser.add_argument("--save", type=Path, help="append every check to this file, as JSON lines")
    flags = parser.parse_args()
    for precision in flags.precision:
        with tempfile.TemporaryDirectory() as folder, surroundings():
            report(Study(trained.trained_checkpoint(flags.layers), precision, Path(folder)), precision, flags)


if __name__ == "__main__":
    main()
