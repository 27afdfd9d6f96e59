"""Which policies to run. Importing this does not import torch, so a server can listen before it loads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from evenstep_client.protocol.messages import DEFAULT_NAME
from evenstep_engines.options import EngineOptions
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_policy.fence import Fence, fenced
from evenstep_policy.robots.choice import with_files_inline

if TYPE_CHECKING:
    from evenstep_policy.checkpoint import Checkpoint


@dataclass(frozen=True)
class PolicySource:
    checkpoint: "str | Checkpoint"  # a folder, a Hub id, or one already open
    revision: str | None
    settings: Mapping[str, Any]  # only those that the user set; the checkpoint decides the rest
    options: EngineOptions
    base: str | None = None  # a folder or a Hub id, for what an export or a LoRA adapter lacks
    limits: str | None = None  # this and `on_limit` beat the server's
    on_limit: str | None = None
    fence: Fence | None = None  # for a checkpoint that a remote caller can choose

    def within(self, fence: Fence) -> "PolicySource":
        """Confines the checkpoint. What the operator's other flags name may still lie anywhere."""
        own = self.base, self.settings.get("action_stats_path"), self.options.calibration
        return replace(self, fence=replace(fence, trusted=[str(each) for each in own if each]))

    @contextmanager
    def confined(self) -> Iterator["PolicySource"]:
        """Holds this thread to the fence, if there is one, and gives the source to load meanwhile."""
        if self.fence is None:
            yield self
            return
        robot = with_files_inline({key: value for key, value in self.settings.items() if key == "robot"})
        with fenced(self.fence):
            yield replace(self, settings={**self.settings, **robot})

    def open(self) -> "Checkpoint":
        from evenstep_policy.checkpoint import Checkpoint, open_checkpoint

        if isinstance(self.checkpoint, Checkpoint):
            return self.checkpoint
        return open_checkpoint(self.checkpoint, self.revision, self.base)


@dataclass(frozen=True)
class PolicySet:
    """The policies with which a server starts."""

    sources: Mapping[str, PolicySource]  # by name
    default: str | None  # as stated
    common: PolicySource  # the flags of a policy that is loaded later; its checkpoint is not used
    unserved: Mapping[str, PolicySource] = field(default_factory=dict)  # the same, of the tables that were left out

    @classmethod
    def of(cls, source: PolicySource) -> "PolicySet":
        return cls({DEFAULT_NAME: source}, DEFAULT_NAME, source)

    @property
    def main(self) -> str | None:
        """Names the stated default, or else the only policy."""
        return self.default or (next(iter(self.sources)) if len(self.sources) == 1 else None)

    def require_main(self) -> str:
        """Names the policy whose weights also serve the world model and the HTTP port."""
        if self.main is None:
            need = f"pass --default-policy with one of {', '.join(self.sources)}"
            raise SettingsError(f"the world model and the HTTP port run on the default policy; {need}")
        return self.main


def title_of(name: str) -> str:
    """Begins a message about a policy. It is empty for that of `--checkpoint`, whose users need not know of names."""
    return "" if name == DEFAULT_NAME else f"policy {name}: "


@contextmanager
def about(name: str) -> Iterator[None]:
    """Makes an error say which policy it is about."""
    try:
        yield
    except EvenstepError as error:
        if not title_of(name):
            raise
        raise SettingsError(f"{title_of(name)}{error}") from None
