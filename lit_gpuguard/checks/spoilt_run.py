"""A run that NaN has spoilt: which rank saw it first, and at which step."""

from __future__ import annotations

from lit_gpuguard.checks.measurements import Measurements, SilentFault, Spoilt
from lit_gpuguard.diagnosis.verdict import Cause
from lit_gpuguard.diagnosis.words import name_ranks, name_some

_ROUNDS_FOR_PEERS = 4
"""Where gradients are not shared, a rank's peers stay sound and never report."""
_ADVICE = (
    "Stop the run, and use no checkpoint from after that step. Run it again with on_nan='stop' (GPUGUARD_ON_NAN=stop), "
    "which names the line and keeps the weights finite."
)


class SpoiltRun:
    def __init__(self) -> None:
        self._call, self._rounds = (0, 0), 0
        self._reports: dict[int, Spoilt] = {}
        self._finished: set[int] = set()

    def add(self, measurements: Measurements) -> SilentFault | None:
        call = (measurements.world_size, measurements.call)
        if call != self._call:
            self._call, self._rounds, self._reports, self._finished = call, 0, {}, set()
        if measurements.is_last:
            self._finished.add(measurements.rank)
        if measurements.spoilt is not None:
            self._reports[measurements.rank] = measurements.spoilt
            self._rounds += measurements.rank == min(self._reports)
        has_heard_all = len(self._finished.union(self._reports)) == measurements.world_size
        if self._reports and (has_heard_all or self._rounds > _ROUNDS_FOR_PEERS):
            return _describe(self._reports, measurements.world_size)
        return None


def _describe(reports: dict[int, Spoilt], world_size: int) -> SilentFault:
    steps = {rank: report.loss_step for rank, report in reports.items() if report.loss_step is not None}
    ranks = [rank for rank in sorted(steps) if steps[rank] == min(steps.values())] or sorted(reports)
    first = reports[ranks[0]]
    is_everywhere = len(ranks) == world_size
    where = "" if world_size == 1 else " on every rank" if is_everywhere else f" on {name_ranks(ranks)}"
    details = []
    if first.loss_step is not None and (not is_everywhere or not _were_weights_first(first)):
        summary = (
            f"The loss was first {'infinite' if first.is_loss_infinite else 'NaN'}{where} at step {first.loss_step}."
        )
        if is_everywhere and first.parameters and (first.finite_at or 0) < first.loss_step:
            details.append(f"It began in that step, or with a gradient of step {first.loss_step - 1}.")
        if first.terms:
            details.append(f"Not finite among that step's logged values: {name_some(first.terms)}.")
    elif first.parameters:
        summary = f"The weights stopped being finite {_name_steps(first)}, while the loss still was."
        details += ["Gradients are shared, so the rank on which it began is not known."] * (world_size > 1)
    else:
        summary = f"The gradients have not been finite since about step {first.finite_at}, while the loss still is."
    if first.parameters:
        details.append(f"Most of {name_some(first.parameters)} is NaN by now, so the run no longer learns.")
    else:
        details.append("The weights no longer change: every step is skipped.")
    culprits = () if is_everywhere and world_size > 1 else tuple(ranks)
    return SilentFault("NaN", summary, details, _ADVICE, Cause.NON_FINITE, culprits)


def _were_weights_first(report: Spoilt) -> bool:
    return report.bad_at is not None and report.loss_step is not None and report.bad_at <= report.loss_step


def _name_steps(report: Spoilt) -> str:
    """The weights are read only now and then."""
    assert report.bad_at is not None
    if report.finite_at is None:
        return f"before step {report.bad_at}"
    last = report.bad_at - 1
    return f"in step {last}" if report.finite_at >= last else f"between steps {report.finite_at} and {last}"
