"""The backends by name. A vendor's runtime is imported only once its backend is chosen."""

import importlib

from evenstep_engines.backends.base import Backend


def get_backend(name: str) -> Backend:
    backend: Backend = importlib.import_module(f"{__name__}.{name}").BACKEND
    return backend
