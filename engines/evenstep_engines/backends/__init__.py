"""The backends by label. A vendor's runtime is imported only once its backend is chosen."""

import importlib

from evenstep_engines.backends.base import Backend

_FALLBACKS = {"tensorrt-opset20": "PLAIN_BACKEND", "torch-uncompiled": "UNCOMPILED_BACKEND"}


def get_backend(label: str) -> Backend:
    module = importlib.import_module(f"{__name__}.{label.partition('-')[0]}")
    backend: Backend = getattr(module, _FALLBACKS.get(label, "BACKEND"))
    return backend
