"""Asks an evenstep server for a robot's next actions."""

from evenstep_client._client import AdminClient, AsyncPolicyClient, PolicyClient
from evenstep_client._errors import PolicyError
from evenstep_client._runner import ChunkRunner, Tick
from evenstep_client._sampler import Sampler, SetPoint
from evenstep_client._stream import AsyncPolicyStream, PolicyStream
from evenstep_client.protocol.generation import Generation

__all__ = [
    "AdminClient",
    "AsyncPolicyClient",
    "AsyncPolicyStream",
    "ChunkRunner",
    "Generation",
    "PolicyClient",
    "PolicyError",
    "PolicyStream",
    "Sampler",
    "SetPoint",
    "Tick",
]
