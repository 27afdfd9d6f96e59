"""`evenstep generate`"""

from pathlib import Path
from typing import Annotated

import typer

from evenstep_client import PolicyError
from evenstep_client.protocol.messages import InputError
from evenstep_client.protocol.result_files import numbered
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_service.commands._shared import Server
from evenstep_service.commands.generate.groups import Actions, Inputs, Prompts, Results, Transfer
from evenstep_service.commands.generate.job import chosen_rpc, read_job, sampling
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import PolicyFlags, flag, option, with_flags
from evenstep_service.config.options import GUARDRAIL_CHOICES, WorldSizes
from evenstep_service.observability.terminal import StartupProgress, one_line

_GUARDRAIL_HELP = f"Without --server, what checks prompts and frames: {GUARDRAIL_CHOICES}. Default: none."
_USUAL = "--checkpoint --prompt --image --video --size --frames --seed --control --actions --domain-name --num-steps"


@with_flags(f"{_USUAL} --inverse-dynamics --predict-actions")
def generate(
    policy: PolicyFlags,
    prompts: Prompts,
    inputs: Inputs,
    results: Results,
    transfer: Transfer,
    actions: Actions,
    credentials: Credentials,
    sizes: WorldSizes,
    output: Annotated[list[Path], flag("A .png, .jpg, .mp4, .wav, .json (actions) or .npy (latents); may repeat.")],
    server: Server = None,
    spec: Annotated[Path | None, flag("A sample file of NVIDIA's cosmos-framework. Flags beat its keys.")] = None,
    sample: Annotated[str | None, flag("The name of the sample to take from a .jsonl --spec.")] = None,
    guardrail: Annotated[str | None, option("guardrail", _GUARDRAIL_HELP)] = None,
) -> None:
    """Run the world model: make images, video, sound or actions. Needs --checkpoint or --server."""
    if server is not None and (guardrail is not None or sizes != WorldSizes()):
        raise SettingsError("--guardrail, --geometries and the limits are the server's; leave them out with --server")
    rpc, typed = chosen_rpc(actions, spec), sampling(policy, server) | {"output": output}
    for group in (prompts, inputs, results, transfer, actions):
        typed |= {name: value for name, value in group.arguments().items() if value is not None}
    job = read_job(rpc, typed, spec, sample)
    try:
        with StartupProgress() as display:
            if server is None:
                result = job.run(policy.source(), sizes, guardrail or "none", display)
            else:
                result = job.ask(server, credentials, display)
    except (PolicyError, InputError, EvenstepError) as error:
        if (key := job.spec_key_behind(error)) is None and isinstance(error, EvenstepError):
            raise
        raise EvenstepError(f"{error} ({key} in {spec})" if key else str(error)) from None
    for each in result.outputs:
        for path in output:
            typer.echo(one_line(f"wrote {numbered(path, each.index)}: {result.mode}, seed {result.seed}"))
