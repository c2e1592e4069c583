"""Ranks that are alive and do not come: why, and on which line."""

from __future__ import annotations

from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Child, Process, Rank
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.diagnosis.wait_graph import PendingCollective, WaitGraph
from lit_gpuguard.diagnosis.words import count, duration, name_ranks, place, ranks_do

TRANSPORT_ADVICE = "Run `gpuguard doctor`, or use SafeDDP(nccl='auto'), to test the path between the GPUs."
ADDRESS_ADVICE = "Check that all ranks can reach MASTER_ADDR:MASTER_PORT and agree on the world size."
NOTHING_HEARD = "Nothing is heard from"
_IF_IDLE = "Find what this line waits for; the dump has every thread and child process."
_IF_WORKING = 'If this work is meant to take so long, wrap it in expect_slow("...") or raise the timeout.'
_IF_PAUSED = (
    "The guard allows such work any time, but torch limits how long the other ranks wait for it. "
    'If it is meant to take so long, raise that limit: SafeDDP(timeout="3h").'
)
_STUCK_KERNEL = "CUDA_LAUNCH_BLOCKING=1 shows the line that launched it."
_IF_ONLY_HISTORIES = "Look at what the blamed ranks did last: their logs, their stacks, and their GPUs' errors (dmesg)."


def explain_stall(culprits: list[Rank], others_wait: bool) -> Verdict:
    if stopped := [rank.rank for rank in culprits if rank.stopped]:
        first = next(rank for rank in culprits if rank.stopped)
        summary = f"{ranks_do(stopped, 'is', 'are')} stopped (SIGSTOP or the like) while the others run."
        advice = f"Find what stopped it. `kill -CONT {first.pid}` resumes a stopped process."
        return Verdict(Cause.RANK_STOPPED, stopped, summary, [advice], stacks.user_frame(first.stack))
    numbers = [rank.rank for rank in culprits]
    first = next((rank for rank in culprits if rank.stack), culprits[0])
    if stacks.waits_for_loader(first.stack):
        return explain_loader(first, [rank.rank for rank in culprits if stacks.waits_for_loader(rank.stack)])
    location = stacks.user_frame(first.stack)
    if stacks.waits_for_build_lock(first.stack) and not advise_on_leftover(first):
        summary = f"{ranks_do(numbers, 'waits', 'wait')} for the lock of an extension build."
        advice = "`gpuguard clean` lists stale locks. guard_jit(), called before the build, prevents them."
        return Verdict(Cause.JIT_LOCK, numbers, summary, [advice], location)
    if not first.pid:  # only its history is known
        summary = f"{ranks_do(numbers, 'never issued')} the collective that the others wait in."
        return Verdict(Cause.RANK_STALLED, numbers, summary, [_IF_ONLY_HISTORIES], location)
    stalled_s = max(first.stalled_s, first.since_progress_s)
    summary = f"{ranks_do(numbers, 'has', 'have')} made no progress for {duration(stalled_s)}"
    summary += ", and the others wait." if others_wait else "."
    details = describe_waits(first)
    advice = _IF_IDLE if first.idle else _IF_WORKING
    if others_wait and not first.overdue and (first.pause or stacks.prepares_data(first) or not first.in_trainer_call):
        advice = _IF_PAUSED
    return Verdict(Cause.RANK_STALLED, numbers, summary, [advise_on_leftover(first) or advice], location, details)


def describe_waits(rank: Rank) -> list[str]:
    """The locks and the child processes that a rank waits for."""
    children = rank.children if stacks.joins_process(rank.stack) else [child for child in rank.children if child.lock]
    lines = [line for child in children[:4] for line in _describe_child(child)]
    return _describe_lock(rank, f"Rank {rank.rank}") + lines


def advise_on_leftover(rank: Rank) -> str | None:
    """The fix, if the rank or a child of its waits for a lock that is held by a process of a dead run."""
    locks = (process.lock for process in (rank, *rank.children) if process.lock and process.lock.is_holder_left_over)
    pid = next((lock.holder_pid for lock in locks), None)
    if pid is None:
        return None
    return f"End process {pid}, which is left over from an earlier run: `kill -9 {pid}`, or `gpuguard clean --yes`."


def explain_rendezvous(missing: list[Rank], waiting: list[Rank]) -> Verdict:
    if not missing:
        summary = "Every rank reached the rendezvous, and it does not finish."
        return Verdict(Cause.RENDEZVOUS_INCOMPLETE, [], summary, [ADDRESS_ADVICE])
    numbers = [rank.rank for rank in missing]
    summary = f"{ranks_do(numbers, 'never joined')} the rendezvous, where {name_ranks(r.rank for r in waiting)} waited."
    location = next(filter(None, (stacks.user_frame(rank.stack) for rank in missing)), None)
    for rank in missing:
        if fix := advise_on_leftover(rank):
            return Verdict(Cause.RENDEZVOUS_INCOMPLETE, numbers, summary, [fix], location, describe_waits(rank))
    advice = (
        "Every rank runs the script from the top and must reach the Trainer. Find what holds this one back."
        if any(rank.pid for rank in missing)
        else "No process was seen for it. Check that the launcher starts devices x num_nodes processes."
    )
    return Verdict(Cause.RENDEZVOUS_INCOMPLETE, numbers, summary, [advice], location)


def explain_unfinished(collective: PendingCollective, waits: WaitGraph) -> Verdict:
    """The verdict on a call that every member has issued, and that does not finish."""
    call, where = next(iter(collective.pending.values())), (collective.group, collective.seq)
    if collective.backend == "nccl" and call.op == "unknown" and not collective.seq:
        summary = "Every rank waits for its GPU. This torch gives no history of NCCL's calls, so no rank is blamed."
        return Verdict(Cause.UNKNOWN, [], summary, ["Compare the ranks' stacks for a call that only some have made."])
    late = sorted(number for number, call in collective.pending.items() if not call.started)
    if 0 < len(late) < len(collective.pending):
        summary = f"{ranks_do(late, 'issued')} {call.op}, but an earlier kernel on its GPU does not finish."
        return Verdict(Cause.RANK_STALLED, late, summary, [f"Find that kernel. {_STUCK_KERNEL}"], divergence=where)
    size = count(len(collective.pending) + len(collective.passed), "rank")
    summary = f"All {size} of group {call.group} issued {call.op}, and it does not finish."
    if call.peer is not None:
        summary = f"{ranks_do(collective.pending, 'issued')} a send and its receive, and they do not finish."
    if collective.backend != "nccl":
        advice = ["Check the network between the ranks, and that they agree on the source or destination rank."]
    elif waits.is_first(collective):
        advice = [TRANSPORT_ADVICE]
    else:
        advice = [TRANSPORT_ADVICE, f"A stuck kernel on one GPU looks the same. {_STUCK_KERNEL}"]
    return Verdict(Cause.TRANSPORT_STALLED, [], summary, advice, divergence=where)


def explain_garbage(receivers: list[Rank]) -> Verdict:
    summary = f"{ranks_do((rank.rank for rank in receivers), 'received')} garbage in one of NCCL's first transfers."
    details = [f"Unpickling it raised {receivers[0].failure}. A broken peer-to-peer path often delivers zeros."]
    return Verdict(Cause.TRANSPORT_STALLED, [], summary, [TRANSPORT_ADVICE], details=details)


def explain_unreachable(lost: list[Rank], has_hung_up: bool) -> Verdict:
    hosts = ", ".join(sorted({rank.host for rank in lost if rank.host})) or "their node"
    summary = f"{NOTHING_HEARD} {name_ranks(rank.rank for rank in lost)} on {hosts}."
    advice = (
        "Its host closed the connections, so the link works. Find what ended its processes: the scheduler, "
        "a container's end, or lack of memory."
        if has_hung_up
        else "Check that node, its scheduler's log and the link. If it is only cut off, it has written its own report."
    )
    return Verdict(Cause.NODE_UNREACHABLE, [rank.rank for rank in lost], summary, [advice])


def explain_loader(rank: Rank, numbers: list[int]) -> Verdict:
    busy = [child for child in rank.children if child.stopped or stacks.is_busy_loader_worker(child.stack)]
    worker = busy[0] if busy else None
    return Verdict(
        Cause.DATALOADER_STALLED,
        numbers,
        f"{ranks_do(numbers, 'has', 'have')} waited {duration(rank.stalled_s)} for a loader worker.",
        [
            "Try num_workers=0 to see whether the dataset blocks by itself. If it does not, a lock was held across "
            "the fork: use multiprocessing_context='spawn', or cv2.setNumThreads(0)."
        ],
        stacks.user_frame(worker.stack) if worker else None,
        _describe_child(worker) if worker else [],
    )


def _describe_child(child: Child) -> list[str]:
    frame = stacks.user_frame(child.stack)
    who = f"Its child process {child.pid}"
    if frame is None or child.exit or stacks.is_resource_tracker(child.stack):
        return _describe_lock(child, who)
    return [f"{who} is {'stopped ' if child.stopped else ''}at {place(frame)}", *_describe_lock(child, who)]


def _describe_lock(process: Process, who: str) -> list[str]:
    if (lock := process.lock) is None:
        return []
    holder = f", held by process {lock.holder_pid} ({lock.holder_command})" if lock.holder_pid else ""
    return [f"{who} waits for the lock {lock.path}{holder}"]
