"""Ranks whose copies of the model differ. DDP makes them equal once, and from then on only reduces gradients."""

from __future__ import annotations

from collections import defaultdict

from lit_gpuguard.checks.measurements import BEFORE_TRAINING, Digest, Gathering, Measurements, SilentFault
from lit_gpuguard.diagnosis.advice import CHANGE_ALIKE
from lit_gpuguard.diagnosis.words import name_ranks, name_some

_MOST_OPEN_DIGESTS = 64
_IF_UNSYNCED = ("It was replaced, added or unfrozen, and DDP has not reduced its gradient since.", CHANGE_ALIKE)
_IF_MOVED = (
    "It was moved to another device or type and back, as by `.cpu()` and `.cuda()`. That takes DDP's hook off it.",
    "Leave the model where it is, and move a copy: `{key: value.cpu() for key, value in model.state_dict().items()}`.",
)
_NO_REDUCTION = "The optimizer steps, and DDP has reduced no gradient."
_IF_TRAINER_BYPASSED = (_NO_REDUCTION, "Call `self.manual_backward(loss)` in place of `loss.backward()`.")
_IF_WRAPPER_BYPASSED = (
    _NO_REDUCTION,
    "Call the DDP wrapper itself, as `model(batch)`. Its `.module`, or a method other than forward, reduces nothing.",
)
_SHARE_VALUE = (
    "Set it from values that all ranks share. Log a scheduler's monitor with sync_dist=True, or average the value "
    "first with `torch.distributed.all_reduce`."
)
_IF_BEFORE_TRAINING = (
    "It was changed after DDP's broadcast and before the first step, as in on_fit_start.",
    "Make that change in setup(), or follow it with `torch.distributed.broadcast(parameter.data, src=0)`.",
)
_IF_STEPPED = (
    "Its gradient is reduced and the optimizers' settings are equal, so something else changes it: code that writes "
    "to it in place, a gradient that is edited after the backward pass, or a backward pass that DDP does not see.",
    "Make each such change inside `with same_on_all_ranks():`, and from values that all ranks share. With manual "
    "optimization, use self.manual_backward for every loss.",
)


class Replicas:
    def __init__(self) -> None:
        self._digests: Gathering[Digest] = Gathering(_MOST_OPEN_DIGESTS)
        self._reductions_before = 0

    def add(self, measurements: Measurements) -> SilentFault | None:
        for digest in measurements.digests:
            # In a loop of the user's own, a rank that trains alone for a while counts other points than its peers.
            point = digest.point if digest.is_trainer else (digest.point, digest.reductions)
            by_rank = self._digests.add(point, measurements, digest)
            if by_rank and any(other.values != digest.values for other in by_rank.values()):
                return _describe(by_rank, is_unreduced=digest.reductions in (0, self._reductions_before))
            if by_rank:
                self._reductions_before = digest.reductions
        return None


def _find_reason(digests: list[Digest], names: list[str], is_unreduced: bool) -> tuple[str, tuple[str, str]]:
    """The parameter that shows it best, the reason and the fix."""
    first = digests[0]
    if first.point == BEFORE_TRAINING and not first.unsynced:
        return names[0], _IF_BEFORE_TRAINING
    if is_unreduced and first.point != BEFORE_TRAINING:
        return names[0], _IF_TRAINER_BYPASSED if first.is_trainer else _IF_WRAPPER_BYPASSED
    for name in names:
        if any(name in digest.unsynced for digest in digests):
            return name, _IF_UNSYNCED
        if any(name in digest.moved for digest in digests):
            return name, _IF_MOVED
    for key, value in first.settings.items():
        if others := [digest.settings[key] for digest in digests if digest.settings.get(key, value) != value]:
            reason = f"The optimizer's `{key.split()[1]}` is {value:.3g} on rank 0, and {others[0]:.3g} on another."
            return names[0], (reason, _SHARE_VALUE)
    return names[0], _IF_STEPPED


def _describe(by_rank: dict[int, Digest], is_unreduced: bool) -> SilentFault:
    digests = [digest for _, digest in sorted(by_rank.items())]
    every_name = dict.fromkeys(name for digest in digests for name in digest.values)
    names = [name for name in every_name if len({digest.values.get(name) for digest in digests}) > 1]
    shown, (reason, advice) = _find_reason(digests, names, is_unreduced)
    names.sort(key=lambda name: name != shown)
    alike: dict[str | None, list[int]] = defaultdict(list)
    for rank, digest in sorted(by_rank.items()):
        alike[digest.values.get(names[0])].append(rank)
    sides = "; ".join(map(name_ranks, list(alike.values())[:6]))
    summary = f"The ranks hold different values of {name_some(names)}, first seen at step {digests[0].step}."
    return SilentFault(
        "replicas differ", summary, [f"`{names[0]}` has {len(alike)} versions: {sides}.", reason], advice
    )
