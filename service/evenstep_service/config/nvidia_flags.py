"""Lets `evenstep serve` take the command line of NVIDIA's `action_policy_server_robolab` and `_libero`.

These are rewritten rather than declared, so that none reads a variable: Kubernetes sets EVENSTEP_PORT to a URL.
"""

import os
from collections.abc import Mapping
from typing import Any

import typer

from evenstep_policy.errors import SettingsError
from evenstep_service.config.command import BOOLEANS, HELP_ALL, Command, values_by_flag
from evenstep_service.config.flags import flag_name
from evenstep_service.config.variables import variable_name

_RENAMED = {
    "--checkpoint-path": "--checkpoint",
    "--hf-revision": "--revision",
    "--port": "--openpi-port",
    "--fps": "--conditioning-fps",
}
_TRANSLATED = {
    "--format-prompt-as-json": "True or False, for --prompt-format json or plain.",
    "--action-dim": "Must be 8, or 10 with --action-space midtrain.",
}
_CONSULTED = ("checkpoint", "action_space")  # our own settings on which a translation depends
_ACTION_DIMS = {"joint_pos": "8", "jointpos": "8", "midtrain": "10", "abs_ik": "10"}
_SHORT_NAMES = ("Cosmos3-Nano-Policy-DROID", "Cosmos3-Edge-Policy-DROID")
_NONE_MEANS_UNSET = (
    "--resolution=None",
    "--conditioning-fps=None",
    "--action-chunk-size=None",
    "--raw-action-dim=None",
    "--action-stats-path=None",
    "--action-normalization=auto",
)
_RESPELLED = {"--action-normalization=None": "--action-normalization=none"}

_EXPORT = "only safetensors checkpoints are read; convert others with cosmos_framework.scripts.export_model"
# flag: (the one value that is honoured, why no other is)
_FIXED: dict[str, tuple[str, str]] = {
    "--guardrails": ("false", "a policy's requests are not checked; --guardrail is for --world-model"),
    "--sampler": ("unipc", "the only sampler is unipc"),
    "--allow-dcp-checkpoint": ("false", _EXPORT),
    "--experiment": ("none", _EXPORT),
    "--experiment-overrides": ("", _EXPORT),
    "--credential-path": ("none", _EXPORT),
    "--run-validation": ("false", "`evenstep verify` checks a checkpoint's engines"),
}
# These change no action, so a launch script that has them still starts.
_IGNORED = {
    "--output-dir": "the server writes no output files",
    "--dump-dir": "--record keeps requests and replies",
    "--dump-every": "--record keeps every request",
    "--max-action-dim": "the checkpoint's weights fix it",
    "--use-torch-compile": "--backend chooses how the model runs",
    "--use-cuda-graphs": "--backend chooses how the model runs",
}
_SWITCHES = (
    "--format-prompt-as-json", "--guardrails", "--allow-dcp-checkpoint", "--use-torch-compile",
    "--use-cuda-graphs", "--run-validation",
)  # fmt: skip
_KNOWN = {*_RENAMED, *_TRANSLATED, *_FIXED, *_IGNORED}


class ServeCommand(Command):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if ctx.meta.get(HELP_ALL):
            rows = [(name, f"Stands for {ours}.") for name, ours in _RENAMED.items()]
            rows += _TRANSLATED.items()
            rows += [(name, f"Must be {value or 'empty'}: {why}.") for name, (value, why) in _FIXED.items()]
            rows += [(name, f"Ignored, because {why}.") for name, why in _IGNORED.items()]
            with formatter.section("The flags of NVIDIA's servers, on the command line of `serve` only"):
                formatter.write_dl(rows)

    def rewrite(self, words: list[str], settings: Mapping[str, Any]) -> list[str]:
        words, theirs = _split(words)
        words = [_RESPELLED.get(word, word) for word in words if word not in _NONE_MEANS_UNSET]
        ours = values_by_flag(words)
        given = {flag_name(key): os.environ.get(variable_name(key)) or settings.get(key, "") for key in _CONSULTED}
        for name, value in theirs.items():
            if (translated := _translate(name, value, given | theirs | ours)) is None:
                continue
            flag, wanted = translated
            if ours.get(flag, wanted) != wanted:
                raise SettingsError(f"{name} {value} conflicts with {flag} {ours[flag]}; give only one")
            words.append(f"{flag}={wanted}")
        return words


def _split(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """The other words, and NVIDIA's flags with their values. A switch's value is true, false or none."""
    rest, others, theirs = list(words), [], {}
    while rest:
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if not equals and name.startswith("--no-") and (switch := name.replace("--no-", "--", 1)) in _SWITCHES:
            theirs[switch] = "false"
        elif name in _KNOWN:
            if not equals and rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            theirs[name] = _checked(name, value)
        else:
            others.append(word)
    return others, theirs


def _checked(name: str, value: str) -> str:
    if name not in _SWITCHES:
        if not value and name != "--experiment-overrides":
            raise SettingsError(f"{name}: need a value")
        return value
    if (word := value.lower() or "true") not in (*BOOLEANS, "none"):
        raise SettingsError(f"{name}: got {value!r:.80}, need True or False")
    return str(BOOLEANS.get(word)).lower()


def _translate(name: str, value: str, given: dict[str, str]) -> tuple[str, str] | None:
    """Our flag and its value, if one is needed."""
    if name in _FIXED:
        honoured, why = _FIXED[name]
        if value.lower() != honoured:
            raise SettingsError(f"{name} cannot be honoured: {why}")
        return None
    if name in _IGNORED:
        _note_ignored(name, _IGNORED[name])
        return None
    if name == "--format-prompt-as-json":
        return None if value == "none" else ("--prompt-format", "json" if value == "true" else "plain")
    if name == "--action-dim":
        return None if value == "None" else _action_space(value, given["--action-space"] or "joint_pos")
    checkpoint = given.get("--checkpoint-path") or given["--checkpoint"]
    is_folder = os.path.isdir(os.path.expanduser(checkpoint))
    if name == "--hf-revision" and is_folder:  # as on NVIDIA's server; our own --revision is an error here
        _note_ignored(name, "the checkpoint is a folder")
        return None
    if name == "--checkpoint-path" and value in _SHORT_NAMES and not is_folder:
        value = f"nvidia/{value}"
    return _RENAMED[name], value


def _action_space(action_dim: str, space: str) -> tuple[str, str]:
    """Names the space that was checked, so that the checkpoint cannot choose another."""
    if (needed := _ACTION_DIMS.get(space, action_dim)) != action_dim:
        raise SettingsError(f"--action-dim: got {action_dim!r:.40}, need {needed} for --action-space {space}")
    return "--action-space", space


def _note_ignored(name: str, why: str) -> None:
    typer.echo(f"note: {name} is ignored: {why}", err=True)
