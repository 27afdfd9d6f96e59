"""A robot is one of a few default-sized calls in flight on a connection. Everything else is bulk work."""

import asyncio
import io
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from PIL import Image

from evenstep_client.protocol.images import MAX_IMAGE_PIXELS
from evenstep_client.protocol.messages import ImageData, Request
from evenstep_policy.settings import PolicySettings

MAX_ROBOT_CALLS = 4  # on one connection: grpcio merges the equal channels of a process, and a cancellation takes time
MAX_ROBOT_MESSAGE_BYTES = 32 * 2**20
MAX_ROBOT_PIXELS = 9_000_000  # of all images together: three 2K cameras, or one of 4K
MAX_ROBOT_PROMPT_CALLS = 2  # a new prompt's, and the empty one's for guidance
BULK_THREADS = 2
CROWDED_WARNING = (
    f"this connection had more than {MAX_ROBOT_CALLS} calls in flight, so they ran as bulk work, behind robots; "
    "give each robot a connection of its own (in grpcio, with the channel option grpc.use_local_subchannel_pool)"
)
_MAX_PROMPT_CHARACTERS = 8192  # which take a few milliseconds to tokenize


class Connection:
    """The event loop counts its senders, and the device's thread reads the count."""

    def __init__(self, identity: Hashable = None) -> None:
        self._identity = object() if identity is None else identity
        self.preparing = asyncio.Semaphore(BULK_THREADS)  # so that connections take turns in the bulk threads
        self.bulk_served_at = -math.inf  # belongs to `Order`
        self._requests: Counter[Hashable] = Counter()  # by sender
        self._numbers: dict[Hashable, int] = {}

    @property
    def is_crowded(self) -> bool:
        return len(self._numbers) > MAX_ROBOT_CALLS

    @contextmanager
    def sending(self, sender: Hashable) -> Iterator[Hashable]:
        """Counts a call or a stream as one of the connection's robots, and gives that robot's id.

        Ids are reused, so a robot's next call takes turns as the same robot. A stream's requests count once.
        """
        free = set(range(MAX_ROBOT_CALLS)).difference(self._numbers.values())
        number = self._numbers.setdefault(sender, min(free, default=0))
        self._requests[sender] += 1
        try:
            yield self._identity, number
        finally:
            self._requests[sender] -= 1
            if not self._requests[sender]:
                del self._requests[sender], self._numbers[sender]


def is_default_sized(request: Request, pixels: Sequence[int], settings: PolicySettings) -> bool:
    """Says whether a request is no more work than a robot's. Whether its prompt is new only the device can tell."""
    adds_guidance = settings.guidance == 1 and request.guidance not in (None, 1)
    adds_steps = (request.num_steps or 0) > settings.num_steps
    is_large = len(request.prompt) > _MAX_PROMPT_CHARACTERS or sum(pixels) > MAX_ROBOT_PIXELS
    return not (adds_guidance or adds_steps or is_large)


def count_pixels(image: ImageData) -> int:
    """Reads a file's header only. A file that the decoder will refuse from that header, saying why, has none."""
    if not isinstance(image, bytes):
        return image.size // 3
    try:
        with Image.open(io.BytesIO(image), formats=("JPEG", "PNG", "WEBP", "BMP")) as header:
            pixels = header.width * header.height
    except Exception:  # Pillow's parsers raise many unrelated types
        return 0
    return pixels if pixels <= MAX_IMAGE_PIXELS else 0
