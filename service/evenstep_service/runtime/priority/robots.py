"""A robot is a connection with one default-sized request in flight. Everything else is bulk work."""

import asyncio
import io
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from PIL import Image

from evenstep_client.protocol.messages import IMAGE_KEYS, ImageData, Request
from evenstep_policy.settings import PolicySettings

MAX_ROBOT_MESSAGE_BYTES = 32 * 2**20
MAX_ROBOT_PREFILLS = 2  # calls of the text tower: a new prompt's, and the empty one's for guidance
BULK_THREADS = 2
_MAX_PIXELS = 9_000_000  # of all images together: three 2K cameras, or one of 4K
_MAX_PROMPT_CHARACTERS = 8192  # which take a few milliseconds to tokenize


class Connection:
    """The event loop counts its senders, and the device's thread reads the count."""

    def __init__(self, identity: Hashable = None) -> None:
        self.identity = object() if identity is None else identity
        self.preparing = asyncio.Semaphore(BULK_THREADS)  # so that connections take turns in the bulk threads
        self.bulk_served_at = -math.inf  # belongs to `Order`
        self._senders: Counter[Hashable] = Counter()

    @property
    def is_crowded(self) -> bool:
        return len(self._senders) > 1

    @contextmanager
    def sending(self, sender: Hashable) -> Iterator[None]:
        """`sender` is a call or a stream. A stream counts once, since it runs one request at a time."""
        self._senders[sender] += 1
        try:
            yield
        finally:
            self._senders[sender] -= 1
            if not self._senders[sender]:
                del self._senders[sender]


class Connections:
    """Those with a request in flight. Use it from one event loop."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[Hashable, Connection] = WeakValueDictionary()

    def get(self, identity: Hashable) -> Connection:
        connection = self._known.get(identity) or Connection(identity)
        self._known[connection.identity] = connection
        return connection


def is_default_sized(request: Request, settings: PolicySettings) -> bool:
    """Decodes no image. Whether the prompt is new only the device's thread can tell."""
    adds_guidance = settings.guidance == 1 and request.guidance not in (None, 1)
    adds_steps = (request.num_steps or 0) > settings.num_steps
    if adds_guidance or adds_steps or len(request.prompt) > _MAX_PROMPT_CHARACTERS:
        return False
    return not are_large(*(getattr(request, name) for name in IMAGE_KEYS), *request.images.values())


def are_large(*images: ImageData | None) -> bool:
    """For one robot's request."""
    return sum(_pixels(image) for image in images if image is not None) > _MAX_PIXELS


def _pixels(image: ImageData) -> int:
    if not isinstance(image, bytes):
        return image.size // 3
    try:
        with Image.open(io.BytesIO(image), formats=("JPEG", "PNG", "WEBP", "BMP")) as header:
            return header.width * header.height
    except Exception:  # the decoder will refuse it from the same header, and say why
        return 0
