"""Stores TensorRT's timing and runtime caches. They only save time, so no trouble with one is an error."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from evenstep_engines.store import try_to_store

logger = logging.getLogger(__name__)

_FORMAT = b"evenstep kernel cache 1\n"


def read_kernel_cache(path: Path) -> bytes:
    """Returns the content if it is intact. A runtime cache holds GPU code, and TensorRT checks only its header."""
    with suppress(OSError):
        stored = path.read_bytes()
        content = stored[len(_header(b"")) :]
        if stored.startswith(_header(content)):
            return content
        logger.warning("ignoring %s, which is damaged or in another format", path)
    return b""


def write_kernel_cache(path: Path, content: bytes) -> None:
    try_to_store(path, _header(content) + content, "TensorRT will do this work again", logging.INFO)


def _header(content: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(content).digest()
