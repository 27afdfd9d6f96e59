"""The job of `evenstep generate`: its arguments, from the flags and the files that they name, and its run."""

import logging
import re
import secrets
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from evenstep_client import Generation, PolicyError
from evenstep_client.protocol.generation import Delivery
from evenstep_client.protocol.messages import InputError
from evenstep_client.protocol.result_files import implied_by_output, numbered
from evenstep_client.protocol.world import task_to_proto, with_start
from evenstep_engines.observer import run_here
from evenstep_policy.errors import SettingsError
from evenstep_service.commands._shared import check_writable, writing
from evenstep_service.commands.generate.groups import Actions
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import PolicyFlags, flag_name
from evenstep_service.config.options import WorldOptions, WorldSizes
from evenstep_service.config.source import PolicySource
from evenstep_service.observability.terminal import StartupProgress
from evenstep_service.runtime.guardrails import load_guardrail

logger = logging.getLogger(__name__)

# Policy settings whose flags set options here.
_SHARED = ("num_steps", "guidance", "guidance_interval", "shift", "domain_name", "resolution", "action_chunk_size")
_INPUTS = ("prompt", "image", "video", "actions")
_EVERY_TIMESTEP = (0, 1000)
_MOST_OUTPUTS_CHECKED = 100


@dataclass(frozen=True)
class Job:
    """Here or on a server, its files are written as the result comes."""

    rpc: str
    inputs: dict[str, Any]
    options: dict[str, Any]
    spec_keys: dict[str, str]  # argument: the key in the spec that it came from

    def ask(self, server: str, credentials: Credentials, display: StartupProgress) -> Generation:
        options: Any = self.options | {"progress": display.progress}
        with credentials.client(server) as client, writing("--output", *self.options["output"]):
            return client._generate(self.rpc, self.inputs, options)

    def run(self, source: PolicySource, sizes: WorldSizes, guardrail: str, display: StartupProgress) -> Generation:
        # Before loading, which may take minutes.
        task, checker = task_to_proto(with_start(self.rpc, self.inputs) | self.options), load_guardrail(guardrail)
        options = WorldOptions(**asdict(sizes), world_model=True, guardrail=guardrail)
        from evenstep_engines.cosmos3.world.loading import load_world
        from evenstep_service.runtime.world_jobs import WorldJob, planned_geometries

        engines = source.options
        if engines.backend == "auto" and not sizes.geometries:  # building a text engine for one prompt would not pay
            engines = replace(engines, backend="torch")
        with closing(load_world(source.open(), engines, planned_geometries(sizes), None, display, warm=False)) as world:
            accepted = WorldJob(self.rpc, task, world, options, checker)
            segments = accepted.segments(secrets.token_hex(8), run_here, display.progress)
            with closing(segments), writing("--output", *self.options["output"]), Delivery(self.options) as delivery:
                for segment in segments:
                    delivery.take(segment)
                return delivery.finish()

    def spec_key_behind(self, error: Exception) -> str | None:
        """Returns the spec's key for the argument that a refusal names, if the argument came from there."""
        text = error.details() if isinstance(error, PolicyError) else str(error)
        return self.spec_keys.get(re.split("[ :]", text)[0])


def chosen_rpc(actions: Actions, spec: Path | None) -> str:
    """Returns the call that the flags ask for. A spec has its own."""
    if sum(map(bool, (spec, actions.inverse_dynamics, actions.predict_actions))) > 1:
        raise SettingsError("--spec, --inverse-dynamics and --predict-actions each choose the mode; need only one")
    if actions.inverse_dynamics:
        return "InverseDynamics"
    return "PredictActions" if actions.predict_actions else "ForwardDynamics" if actions.actions else "Generate"


def sampling(policy: PolicyFlags, server: str | None) -> dict[str, Any]:
    """Returns the job's options among the policy's flags. Not from variables, which are meant for a robot."""
    for name in policy.typed:
        if name not in _SHARED and (server is not None or name in policy.settings or name == "preset"):
            raise SettingsError(f"{flag_name(name)} has no meaning for `generate`{' --server' if server else ''}")
    chosen = {name: policy.settings[name] for name in policy.typed if name in _SHARED}
    return {name: _EVERY_TIMESTEP if value is None else value for name, value in chosen.items()}


def read_job(rpc: str, typed: dict[str, Any], spec: Path | None, sample: str | None) -> Job:
    """Completes the arguments that flags give with the spec's, and with what the output files imply."""
    arguments, keys = dict(typed), dict[str, str]()
    if spec is not None:
        from evenstep_service.storage.job_specs import read_spec  # imports pydantic

        rpc, arguments, keys = read_spec(spec, sample, typed)
    elif sample is not None:
        raise SettingsError("--sample: needs the --spec file that has it")
    arguments |= _for_outputs(rpc, arguments)
    if spec and rpc == "Generate" and arguments.get("frames") != 1 and "negative_prompt" not in arguments:
        logger.warning("NVIDIA's framework would add its neg_prompts.json; pass that with --negative-prompt-file")
    return Job(rpc, {name: arguments.pop(name, None) for name in _INPUTS}, arguments, keys)


def _for_outputs(rpc: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """What the files imply. One that could not be written is refused now, not after minutes of work."""
    try:
        implied = implied_by_output(rpc, arguments)
    except InputError as error:
        raise SettingsError(f"--{error}") from None
    count = arguments.get("num_outputs")
    for path in arguments["output"]:
        for index in range(min(count, _MOST_OUTPUTS_CHECKED) if isinstance(count, int) else 1):
            check_writable("--output", numbered(path, index))
    return implied
