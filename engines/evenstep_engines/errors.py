"""How engines fail. Importing this does not import torch."""

import re

from evenstep_policy.errors import EvenstepError

# How Python, torch, CUDA, TensorRT and C++ say so, in an error's name or text.
NO_MEMORY = re.compile(r"out ?of ?memory|MemoryError|bad_alloc|(cannot|can't) allocate memory", re.IGNORECASE)


class EngineError(EvenstepError):
    """One backend could not build or load an engine. Another backend may."""


class ParityError(EngineError):
    """An engine runs, but does not compute what the reference does."""


class OutOfMemory(EngineError):
    """One backend ran out of memory, though the estimate said that the model would fit."""


class OverBudget(EvenstepError):
    """A job or a rollout would take more memory than the robots leave. The message is fit to send to a client."""


class CacheError(EvenstepError):
    """The cache cannot provide or store an engine, whatever the backend."""
