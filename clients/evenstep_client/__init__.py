"""Asks an evenstep server for a robot's next actions."""

from evenstep_client._client import PolicyClient
from evenstep_client._errors import PolicyError

__all__ = ["PolicyClient", "PolicyError"]
