"""Where the policies of one server keep their prompts."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class PromptStore:
    """A copy with another `tower` has the same contents and the same budget. A family's prompt cache fills it."""

    tower: Hashable = None  # the loaded graph that computes this policy's prompts
    prompts: OrderedDict[tuple[Hashable, Hashable], Any] = field(default_factory=OrderedDict)  # by tower and tokens
    limits: dict[tuple[Hashable, int], int] = field(default_factory=dict)  # bytes, by each open cache's tower and id
    lock: threading.Lock = field(default_factory=threading.Lock)
