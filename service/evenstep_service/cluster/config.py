"""The application that a Serve config file names, built from `evenstep serve`'s flags."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from evenstep_policy.errors import SettingsError
from evenstep_service.cluster.options import (
    TOKEN_FILE_VARIABLE,
    TOKEN_VARIABLE,
    ReplicaOptions,
    Scaling,
    check_supported,
)
from evenstep_service.config.access import Access
from evenstep_service.config.flags import PolicyFlags, flag_name, with_flags
from evenstep_service.config.nvidia_flags import ServeCommand
from evenstep_service.config.options import Listening, ServingOptions, WorldSizes
from evenstep_service.observability.logs import LogOptions

_SET_ELSEWHERE = {
    "--token": f"Ray shows its config to whoever can reach it; set {TOKEN_VARIABLE} on every node instead",
    "--token-file": f"set {TOKEN_FILE_VARIABLE} on every node instead",
    "--host": "set http_options.host instead; gRPC and the metrics listen on every interface",
    "--grpc-port": "set grpc_options.port instead",
    "--openpi-port": "set http_options.port instead",
    "--http-port": "replicas do not serve NVIDIA's HTTP protocol; run single servers behind a load balancer",
}


class _RayCommand(ServeCommand):
    def rewrite(self, words: list[str], settings: Mapping[str, Any]) -> list[str]:
        words = super().rewrite(words, settings)
        _refuse_set_elsewhere("args.flags", (word.partition("=")[0] for word in words))
        return words

    def settings_in_file(self, path: Path, known: set[str]) -> dict[str, Any]:
        """The file may also hold the sizes for `evenstep build`, which no replica uses."""
        settings = super().settings_in_file(path, known | {field.name for field in fields(WorldSizes)})
        _refuse_set_elsewhere("--config", map(flag_name, settings))
        return settings


def _refuse_set_elsewhere(where: str, flags: Iterable[str]) -> None:
    for name in flags:
        if name in _SET_ELSEWHERE:
            raise SettingsError(f"{where}: {name}: {_SET_ELSEWHERE[name]}")


def build(args: Mapping[str, Any]) -> Any:
    from evenstep_service.cluster.deployment import application

    return application(*read_args(args), ray_actor_options={"num_gpus": 1})


def read_args(args: Mapping[str, Any]) -> tuple[ReplicaOptions, Scaling]:
    if unknown := args.keys() - {"flags", "require_token"}:
        raise SettingsError(f"args: got {', '.join(sorted(map(str, unknown)))}, need only flags and require_token")
    if not isinstance(require_token := args.get("require_token", True), bool):
        raise SettingsError(f"args.require_token: got {type(require_token).__name__}, need true or false")

    @with_flags()
    def serve(
        policy: PolicyFlags,
        listening: Listening,
        access: Access,
        serving: ServingOptions,
        logs: LogOptions,
        scaling: Scaling,
    ) -> tuple[ReplicaOptions, Scaling]:
        check_supported(policies := policy.policies(), access, serving)
        required = require_token or bool(access.tokens)
        return ReplicaOptions(policies, serving, logs, "0.0.0.0", listening.metrics_port, required), scaling

    app = typer.Typer(add_completion=False)
    app.command(cls=_RayCommand, add_help_option=False)(serve)
    command: Any = typer.main.get_command(app)
    return command.main(_words(args.get("flags", "")), "args.flags", standalone_mode=False)


def _words(flags: Any) -> list[str]:
    if isinstance(flags, list):
        return [str(word) for word in flags]
    if not isinstance(flags, str):
        raise SettingsError(f"args.flags: got {type(flags).__name__}, need a command line or a list of its words")
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise SettingsError(f"args.flags: {error}") from None
