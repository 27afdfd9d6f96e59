"""The `EVENSTEP_*` variables: their names, and which of those in the environment are not ours."""

import os
import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from evenstep_policy.errors import SettingsError
from evenstep_policy.json_files import misspelling_of

_PREFIX = "EVENSTEP_"
# Kubernetes sets these in every pod for a Service named evenstep or evenstep-SOMETHING.
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)")
_LINK_SCHEMES = ("tcp://", "udp://", "sctp://")


def variable_name(name: str) -> str:
    return _PREFIX + name.upper()


def nearest(name: str, names: Collection[str]) -> str:
    return get_close_matches(name, names, n=1, cutoff=0)[0]


def is_port_link(name: object) -> bool:
    """Says whether Kubernetes set this variable to a URL, as it sets EVENSTEP_GRPC_PORT for a Service evenstep-grpc."""
    return isinstance(name, str) and name.endswith("_PORT") and os.environ.get(name, "").startswith(_LINK_SCHEMES)


def misspelt_variables(known: Collection[str]) -> Iterator[str]:
    """Yields a warning for each that no command reads. Raises for a near miss, whose setting would silently not hold.

    No message holds the value, which may be the token.
    """
    endings = [name.removeprefix(_PREFIX) for name in known]
    for name in sorted(os.environ):
        is_foreign = name.startswith(f"{_PREFIX}TEST_") or is_port_link(name) or _SERVICE_LINK.fullmatch(name)
        if name.upper().startswith(_PREFIX) and name not in known and not is_foreign:
            ending = name[len(_PREFIX) :].upper().removesuffix("_FILE")  # as other images take their secrets
            if meant := misspelling_of(ending, [each.lower() for each in endings]):
                raise SettingsError(f"{name}: no command reads it; unset it, or use {variable_name(meant)}")
            closest = _PREFIX + nearest(name.upper().removeprefix(_PREFIX), endings)
            yield f"{name} is ignored, because no command reads it; the nearest is {closest}"
