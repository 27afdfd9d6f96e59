"""From the flags of `evenstep generate`, and the files that they name, to a job's arguments."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep_client import PolicyError
from evenstep_client.protocol.messages import InputError
from evenstep_client.protocol.result_files import implied_by_output, numbered
from evenstep_client.protocol.world import GenerationOptions
from evenstep_policy.errors import SettingsError
from evenstep_service.commands._outputs import check_writable
from evenstep_service.config.flags import PolicyFlags, flag_name, parse_numbers
from evenstep_service.observability.terminal import one_line
from evenstep_service.storage.jobs.inputs import read_actions, read_prompt
from evenstep_service.storage.jobs.specs import Spec, SpecFile, action_defaults, read_spec

logger = logging.getLogger(__name__)

# Policy settings whose flags set options here.
_SHARED = ("num_steps", "guidance", "guidance_interval", "shift", "domain_name", "resolution", "action_chunk_size")
_INPUTS = ("prompt", "image", "video", "actions")
_BY_KIND = ("controls", "control_weights")
_EVERY_TIMESTEP = (0, 1000)
_MOST_OUTPUTS_CHECKED = 100


@dataclass(frozen=True)
class Job:
    rpc: str
    inputs: dict[str, Any]
    options: dict[str, Any]
    spec_keys: dict[str, str]  # argument: the key in the spec that it came from

    def spec_key_behind(self, error: Exception) -> str | None:
        """A refusal names our argument, which the spec may call something else."""
        text = error.details() if isinstance(error, PolicyError) else str(error)
        return self.spec_keys.get(re.split("[ :]", text)[0])


def read_job(flags: dict[str, Any]) -> Job:
    if flags["sample"] is not None and flags["spec"] is None:
        raise SettingsError("--sample: needs the --spec file that has it")
    spec = Spec() if flags["spec"] is None else read_spec(flags["spec"], flags["sample"])
    rpc, typed = _rpc(flags, spec), _typed(flags)
    from_spec = _not_replaced(spec, typed)
    arguments = {name: _opened(name, value) for name, value in from_spec.items()}
    arguments |= {name: arguments.get(name, {}) | each if name in _BY_KIND else each for name, each in typed.items()}
    if flags["spec"] and rpc != "Generate":
        arguments |= action_defaults(rpc, arguments)
    arguments |= _for_outputs(rpc, arguments)
    for sentence in spec.unread:
        logger.warning("%s", sentence)
    if flags["spec"] and rpc == "Generate" and arguments.get("frames") != 1 and "negative_prompt" not in arguments:
        logger.warning("NVIDIA's framework would add its neg_prompts.json; pass that with --negative-prompt-file")
    inputs = {name: arguments.pop(name, None) for name in _INPUTS}
    return Job(rpc, inputs, arguments, {name: key for name, key in spec.keys.items() if name not in typed})


def _rpc(flags: dict[str, Any], spec: Spec) -> str:
    switches = {"inverse_dynamics": "InverseDynamics", "predict_actions": "PredictActions"}
    chosen = [name for name in ("spec", *switches) if flags[name]]
    if len(chosen) > 1:
        raise SettingsError(f"{' and '.join(map(flag_name, chosen))} each choose the mode; need one of them")
    return switches.get(chosen[0], spec.rpc) if chosen else "ForwardDynamics" if flags["actions"] else "Generate"


def _typed(flags: dict[str, Any]) -> dict[str, Any]:
    """The arguments that flags give."""
    values = {name: value for name, value in flags.items() if name in (*_INPUTS, *GenerationOptions.__annotations__)}
    values |= {name: _prompt(name, flags[name], flags[f"{name}_file"]) for name in ("prompt", "negative_prompt")}
    values["sound"] = flags["sound"] or None
    values["actions"] = flags["actions"] and read_actions("--actions", flags["actions"])
    values["controls"] = {kind: path or None for kind, path in _by_kind("--control", flags["control"]).items()} or None
    values["control_weights"] = _weights(flags["control_weight"]) or None
    for name, kind in (("clean_latent_frames", int), ("control_guidance_interval", float)):
        values[name] = None if flags[name] is None else parse_numbers(name, flags[name], kind)
    values |= _sampling(flags["policy"], flags["server"]) | _size(flags["size"])
    return {name: value for name, value in values.items() if value is not None}


def _prompt(name: str, text: str | None, path: Path | None) -> str | None:
    flag, file_flag = flag_name(name), flag_name(f"{name}_file")
    if path is not None:
        if text is not None:
            raise SettingsError(f"{flag} and {file_flag}: need one or the other")
        return read_prompt(file_flag, path, may_be_empty=name != "prompt")
    if text and os.path.isfile(os.path.expanduser(text)):
        hint = "use --prompt-file or --negative-prompt-file for its content"
        logger.warning("%s %s is the name of a file, and that name is now the text; %s", flag, one_line(text), hint)
    return text


def _sampling(policy: PolicyFlags, server: str | None) -> dict[str, Any]:
    """Only from the command line: the environment's settings are meant for a robot."""
    for name in policy.typed:
        if name not in _SHARED and (server is not None or name in policy.settings or name == "preset"):
            raise SettingsError(f"{flag_name(name)} has no meaning for `generate`{' --server' * bool(server)}")
    chosen = {name: policy.settings[name] for name in policy.typed if name in _SHARED}
    return {name: _EVERY_TIMESTEP if value is None else value for name, value in chosen.items()}


def _size(size: str | None) -> dict[str, int]:
    if size is None:
        return {}
    if not (found := re.fullmatch(r"(\d{1,6})[xX×](\d{1,6})", size.strip())):
        raise SettingsError(f"--size: got {size!r:.40}, need WIDTHxHEIGHT, such as 832x480")
    return {"width": int(found[1]), "height": int(found[2])}


def _by_kind(flag: str, words: list[str] | None) -> dict[str, str]:
    values = {kind: value for kind, _, value in (word.partition("=") for word in words or ())}
    if len(values) != len(words or ()):
        raise SettingsError(f"{flag}: need each kind at most once")
    return values


def _weights(words: list[str] | None) -> dict[str, float]:
    try:
        return {kind: float(weight) for kind, weight in _by_kind("--control-weight", words).items()}
    except ValueError:
        raise SettingsError(f"--control-weight: got {words!r:.80}, need KIND=NUMBER, such as depth=2") from None


def _not_replaced(spec: Spec, typed: dict[str, Any]) -> dict[str, Any]:
    replaced = typed.keys() - set(_BY_KIND)
    if "width" in typed:
        replaced |= {"resolution", "aspect_ratio"}
    if typed.keys() & {"image", "video"}:
        replaced |= {"image", "video"}
    kept = {name: value for name, value in spec.arguments.items() if name not in replaced}
    if "controls" in kept:
        kept["controls"] = {
            kind: file for kind, file in kept["controls"].items() if kind not in typed.get("controls", ())
        }
    if missing := [name for name, value in kept.items() if value is None]:
        raise SettingsError(f"vision_path: missing; this model_mode needs it, or {flag_name(missing[0])}")
    return kept


def _opened(name: str, value: Any) -> Any:
    if name == "controls":
        return {kind: file and file.path() for kind, file in value.items()}
    if not isinstance(value, SpecFile):
        return value
    if name.endswith("prompt"):
        return read_prompt(value.key, value.path(), may_be_empty=name != "prompt")
    return read_actions(value.key, value.path()) if name == "actions" else value.path()


def _for_outputs(rpc: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """What the files imply. One that could not be written is refused now, not after minutes of work."""
    try:
        implied = implied_by_output(rpc, arguments)
    except InputError as error:
        raise SettingsError(f"--{error}") from None
    count = arguments.get("num_outputs")
    for path in arguments["output"]:
        for index in range(min(count, _MOST_OUTPUTS_CHECKED) if isinstance(count, int) else 1):
            check_writable("--output", numbered(path.expanduser(), index))
    return implied
