"""Evidence of jobs that never ran: seeded, with subgroups, and with one planted fault or none."""

import random
from typing import NamedTuple

from lit_gpuguard.diagnosis.evidence import Collective, Evidence, Frame, Group, Rank, Thread

OPERATIONS = [("all_reduce", 400), ("all_reduce", 8), ("broadcast", 16), ("barrier", None), ("all_gather", 64)]
WAITING = Frame("/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py", 1, "wait", "work.wait()")
PLANTED = Frame("/home/me/train.py", 999, "training_step", "planted()")


class Call(NamedTuple):
    group: str
    op: str
    size_bytes: int
    site: Frame


def simulate(seed, size, fault=None, backend="gloo", length=24):
    """Returns the evidence at the moment when no rank can go on, and the faulty rank."""
    rng = random.Random(seed)
    groups = {"0": tuple(range(size))}
    groups |= {str(number): tuple(sorted(rng.sample(range(size), rng.randint(3, size)))) for number in (1, 2)}
    sites = [Frame("/home/me/train.py", line, "training_step") for line in range(length)]
    program = [Call(rng.choice(list(groups)), *rng.choice(OPERATIONS), site) for site in sites]
    program.append(Call("0", "reduce", 4, Frame("/home/me/train.py", 500, "finish")))
    members = {name: set(ranks) for name, ranks in groups.items()}
    plans = [[call for call in program if rank in members[call.group]] for rank in range(size)]
    culprit = rng.randrange(size) if fault else None
    if fault:
        plan = plans[culprit]
        at = rng.randrange(len(plan))
        if fault == "stall":
            del plan[at:]
        elif fault == "extra":
            plan.insert(at, Call(plan[at].group, *rng.choice(OPERATIONS), PLANTED))
        elif fault == "replace":
            plan[at] = Call(plan[at].group, "scatter", None, PLANTED)
    done = _run(plans, groups, stop_after=None if fault else rng.randrange(length))
    ranks = [_describe(rank, plans[rank], done[rank], members, backend, rng) for rank in range(size)]
    return Evidence(ranks, {name: Group(ranks, backend, 1800.0) for name, ranks in groups.items()}), culprit


def _run(plans, groups, stop_after):
    """A call finishes when all members of its group stand at calls of that group with one operation and size."""
    done, finished = [0] * len(plans), 0
    while finished != stop_after:
        for name, members in groups.items():
            heads = {plans[rank][done[rank]][:3] if done[rank] < len(plans[rank]) else None for rank in members}
            if len(heads) == 1 and None not in heads and heads.pop()[0] == name:
                for rank in members:
                    done[rank] += 1
                finished += 1
                break
        else:
            break
    return done


def _describe(rank, plan, done, groups, backend, rng):
    """Under NCCL the CPU runs ahead of the call that blocks."""
    issued, calls = {name: 0 for name, members in groups.items() if rank in members}, []
    for index, call in enumerate(plan[: done + 1 + (rng.randrange(4) if backend == "nccl" else 0)]):
        issued[call.group] += 1
        frames = (WAITING, call.site)
        calls.append(Collective(call.group, issued[call.group], call.op, index < done, call.size_bytes, frames=frames))
    stack = calls[-1].frames if done < len(plan) else (PLANTED,)
    clocks = {"quiet_s": 5.0, "idle_s": 4.0, "waiting_s": 5.0 * (done < len(plan))}
    return Rank(
        1000 + rank, [Thread("main", stack, True)], rank=rank, call=1, collectives=calls, issued=issued, **clocks
    )
