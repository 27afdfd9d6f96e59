"""The backends by name. A vendor's runtime is imported only once its backend is chosen."""

import importlib

from evenstep_engines.backends.base import Backend


def get_backend(name: str, compiled: bool = False) -> Backend:
    """`compiled` makes torch compile on the CPU as it does on a GPU. Other backends always compile."""
    module = importlib.import_module(f"{__name__}.{name}")
    backend: Backend = module.COMPILED_BACKEND if compiled and name == "torch" else module.BACKEND
    return backend
