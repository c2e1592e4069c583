"""Ranks whose copies of the model differ. DDP makes them equal once, and from then on only reduces gradients."""

from __future__ import annotations

from collections import defaultdict

from lit_gpuguard.checks.measurements import BEFORE_TRAINING, Digest, Gathering, Measurements, SilentFault
from lit_gpuguard.diagnosis.words import name_ranks, name_some

_MOST_OPEN_DIGESTS = 64
_IF_UNSYNCED = (
    "It was replaced, added or unfrozen after DDP wrapped the model, so its gradient is not reduced.",
    "After each such change, wrap the model anew on every rank, which also makes the copies equal. In a "
    "LightningModule: `self.trainer.strategy.model = self; self.trainer.strategy.configure_ddp()`.",
)
_IF_BEFORE_TRAINING = (
    "It was changed after DDP's broadcast and before the first step, as in on_fit_start.",
    "Make that change in setup(), or follow it with `torch.distributed.broadcast(parameter.data, src=0)`.",
)
_IF_STEPPED = (
    "The ranks stepped it differently: by their own learning rate or optimizer, by a change in place, "
    "or with gradients that were not reduced.",
    "Base every change to the parameters and the optimizer on values that all ranks share.",
)


class Replicas:
    def __init__(self) -> None:
        self._digests: Gathering[Digest] = Gathering(_MOST_OPEN_DIGESTS)

    def add(self, measurements: Measurements) -> SilentFault | None:
        for digest in measurements.digests:
            by_rank = self._digests.add(digest.point, measurements, digest)
            if by_rank and any(other.values != digest.values for other in by_rank.values()):
                return _describe(by_rank)
        return None


def _describe(by_rank: dict[int, Digest]) -> SilentFault:
    digests = [digest for _, digest in sorted(by_rank.items())]
    every_name = dict.fromkeys(name for digest in digests for name in digest.values)
    names = [name for name in every_name if len({digest.values.get(name) for digest in digests}) > 1]
    unsynced = [name for name in names if any(name in digest.unsynced for digest in digests)]
    if unsynced:
        names, (reason, advice) = unsynced + [name for name in names if name not in unsynced], _IF_UNSYNCED
    else:
        reason, advice = _IF_BEFORE_TRAINING if digests[0].point == BEFORE_TRAINING else _IF_STEPPED
    alike: dict[str | None, list[int]] = defaultdict(list)
    for rank, digest in sorted(by_rank.items()):
        alike[digest.values.get(names[0])].append(rank)
    sides = "; ".join(map(name_ranks, list(alike.values())[:6]))
    summary = f"The ranks hold different values of {name_some(names)}, first seen at step {digests[0].step}."
    return SilentFault(
        "replicas differ", summary, [f"`{names[0]}` has {len(alike)} versions: {sides}.", reason], advice
    )
