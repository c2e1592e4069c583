"""What the checks are given, and what they find."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, NamedTuple, Optional, TypeVar

from lit_gpuguard.diagnosis.evidence import Frame, MemoryUse
from lit_gpuguard.diagnosis.verdict import Cause

T = TypeVar("T")


class Reduction(NamedTuple):
    """One logged value that was reduced over all ranks."""

    number: int
    key: str
    step: int


class Digest(NamedTuple):
    """A rank's parameters at a point that all ranks pass."""

    point: int
    """``BEFORE_TRAINING``, ``AFTER_TRAINING``, or the number of batches so far."""
    step: int
    values: dict[str, str]
    unsynced: list[str]
    """The parameters that DDP does not know, and so never reduces."""
    moved: list[str]
    """Those that have been on another device or of another type, which takes DDP's hook off them."""
    reductions: int
    """How many backward passes DDP has reduced."""
    settings: dict[str, float]
    """The optimizers' numbers, such as the learning rate."""
    is_trainer: bool


class Data(NamedTuple):
    """What a rank's training loaders have given."""

    first_batches: Optional[str]
    """Their fingerprints, if all could be read."""
    repeats_order: bool
    lacks_epoch: bool


BEFORE_TRAINING, AFTER_TRAINING = 0, -1


class Place(str, Enum):
    WAITING = "waiting"
    """In a collective, in the backward pass, or for its GPU."""
    LOADER = "loader"
    HOST = "host code"


class Glance(NamedTuple):
    """Where the training thread was at one moment."""

    step: int
    at_s: float
    """On the rank's own clock."""
    place: Place


class Spoilt(NamedTuple):
    """A rank's account of how NaN has spoilt its training."""

    loss_step: Optional[int]
    """Since when the loss has not been finite."""
    is_loss_infinite: bool
    terms: list[str]
    """The logged values that were not finite in that step."""
    parameters: list[str]
    """Those that are mostly NaN. With none, the weights stand still."""
    finite_at: Optional[int]
    """The last step that is known to have begun with finite weights, or with weights that had moved."""
    bad_at: Optional[int]
    """The first that is known to have begun with NaN in them."""


@dataclass
class Measurements:
    """What one rank has measured since its last message."""

    rank: int
    world_size: int
    call: int
    """Counts the process's calls with this number of ranks."""
    reductions: list[Reduction] = field(default_factory=list)
    lines: dict[str, Frame] = field(default_factory=dict)
    """Where each key of ``reductions`` is logged."""
    digests: list[Digest] = field(default_factory=list)
    glances: list[Glance] = field(default_factory=list)
    spoilt: Optional[Spoilt] = None
    data: Optional[Data] = None
    memory: Optional[MemoryUse] = None
    gpu: Optional[str] = None
    """As ``cuda.name_gpu`` gives it."""
    gpu_utilisation: Optional[int] = None
    throttle_reasons: list[str] = field(default_factory=list)
    """The sentinel adds these two from NVML, and ``gpu``."""
    is_last: bool = False

    @property
    def has_news(self) -> bool:
        return bool(self.reductions or self.digests or self.glances or self.spoilt or self.memory or self.data)


class SilentFault(NamedTuple):
    kind: str
    summary: str
    details: list[str]
    advice: str
    alert_cause: Optional[Cause] = None
    """Given where the run is being lost, so that the user must hear of it at once."""
    ranks: tuple[int, ...] = ()


class Gathering(Generic[T]):
    """Collects each rank's value for a point. A rank may never report, so only so many points are kept open."""

    def __init__(self, most_open: int) -> None:
        self._open: dict[Hashable, dict[int, T]] = {}
        self._most_open = most_open

    def add(self, point: Hashable, sender: Measurements, value: T) -> Optional[dict[int, T]]:
        """Return all ranks' values, if this was the last one."""
        key = (sender.call, point)
        values = self._open.setdefault(key, {})
        values[sender.rank] = value
        if len(values) == sender.world_size:
            return self._open.pop(key)
        if len(self._open) > self._most_open:
            del self._open[next(iter(self._open))]
        return None
