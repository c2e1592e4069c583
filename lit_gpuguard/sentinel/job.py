"""The job's processes on this node: who they are, and what they say."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import time
from collections import deque
from typing import Callable

from lit_gpuguard.link import messages
from lit_gpuguard.link.channel import Channel
from lit_gpuguard.link.messages import Plan, State
from lit_gpuguard.sentinel.member import Member
from lit_gpuguard.system import cgroup, procfs
from lit_gpuguard.system.procfs import Identity

TICK_S = 0.25
_LONGEST_TICK_S = 1.0
_CENSUS_EVERY_S = 5.0
_MOST_TURNS = 64
_DYING_WITHIN_S = 10.0
_SAME_RENDEZVOUS = "another job here has the same rendezvous, so this one is unguarded. Give it its own MASTER_PORT."


class GuardFailure(Exception):
    """A rank's own part of the guard has failed, so the evidence can no longer be trusted."""


class Job:
    def __init__(self, key: str, listener: socket.socket) -> None:
        self.key = key
        self.plan: Plan | None = None
        self.members: list[Member] = []
        """Everyone who is connected."""
        self.ranks: dict[int, Member] = {}
        """The ranks that have enlisted, dead or alive."""
        self.absentees: dict[int, Member] = {}
        """The other ranks of the world."""
        self.launcher: Member | None = None
        self.crashed_helpers: deque[Member] = deque(maxlen=8)
        self.status_queries: list[tuple[Member, messages.StatusQuery]] = []
        self.paused: str | None = None
        self.folder = ""
        """The ranks' working directory."""
        self._owner: Identity | None = None
        self._was_orphaned = False
        self._oom_kills: deque[int | None] = deque(maxlen=2)
        self._last_tick = self._last_census = time.monotonic()
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)

    @property
    def local(self) -> list[Member]:
        """The ranks whose processes are known."""
        return [member for member in (*self.ranks.values(), *self.absentees.values()) if member.process.pid]

    @property
    def helpers(self) -> list[Member]:
        return [member for member in self.members if member.state.rank is None and member.ancestors]

    @property
    def running(self) -> bool:
        return any(member.alive for member in self.ranks.values()) or bool(self.launcher and self.launcher.channel)

    @property
    def orphaned(self) -> bool:
        """Whether ranks live on after the process that waited for them has died or given up."""
        gave_up = self.launcher is not None and self.launcher.channel is None
        if gave_up or (self._owner is not None and not self._owner.alive):
            self._was_orphaned |= any(member.process.alive for member in self.local)
        return self._was_orphaned

    def has_launched_others(self, member: Member) -> bool:
        return any(member.process.pid in other.ancestors[:1] for other in self.local)

    def helpers_of(self, rank: Member) -> list[Member]:
        """Crashed ones too."""
        pids = {member.process.pid for member in self.local}
        return [
            helper
            for helper in (*self.helpers, *self.crashed_helpers)
            if next((pid for pid in helper.ancestors if pid in pids), None) == rank.process.pid
        ]

    def wait_until(self, done: Callable[[], bool], timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not done():
            if time.monotonic() >= deadline:
                return False
            self.listen(0.02)
        return True

    def listen(self, timeout_s: float = TICK_S) -> None:
        """Take in what happens within the timeout, and advance the clocks."""
        self._take_messages(timeout_s)
        self._advance_clocks()
        if time.monotonic() - self._last_census >= _CENSUS_EVERY_S:
            self.take_census()

    def take_census(self) -> None:
        self._last_census = time.monotonic()
        others = frozenset((os.getpid(), *(member.process.pid for member in self.local)))
        for member in self.local:
            current = procfs.descendants(member.process.pid, others) if member.alive else []
            known = {process for process in member.descendants if process.alive and process.pid not in others}
            member.descendants = known.union(current)
        self._oom_kills.append(cgroup.count_oom_kills(os.getpid()))

    def _take_messages(self, timeout_s: float) -> None:
        """Return early for anyone but a helper: loader workers come and go too often to look after each."""
        deadline, late_turns = time.monotonic() + timeout_s, 0
        # All that has happened is known before any of it is judged.
        while late_turns < _MOST_TURNS and (ready := self._selector.select(deadline - time.monotonic())):
            for key, _ in ready:
                self._dispatch(key)
                if self.status_queries or (key.data and not key.data.is_helper):
                    deadline = 0.0
            late_turns += time.monotonic() >= deadline

    def _advance_clocks(self) -> None:
        now = time.monotonic()
        # A long gap means that the sentinel was suspended, and most likely the job with it.
        seconds, self._last_tick = min(now - self._last_tick, _LONGEST_TICK_S), now
        for member in (*self.ranks.values(), *self.absentees.values()):
            member.advance(seconds, paused=self.paused is not None)
        for member in self.ranks.values():
            if member.pidfd is None or member.channel is None:
                self._check_alive(member)
            if member.alive and member.channel is None and not member.state.leaving:
                member.hung_up_s += seconds
            if member.hung_up_s > _DYING_WITHIN_S:
                raise GuardFailure(f"rank {member.state.rank} has closed its connection to the sentinel")
        if not all(member.stopped for member in self.local if member.alive):
            for member in self.members:
                member.pause_s = {pause: elapsed + seconds for pause, elapsed in member.pause_s.items()}

    def _dispatch(self, key: selectors.SelectorKey) -> None:
        if key.fileobj is self._listener:
            self._accept()
        elif key.fd == key.data.pidfd:
            self._check_alive(key.data)
        elif key.data.channel:
            self._hear(key.data)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            channel = Channel(self._listener.accept()[0])
            member = Member(Identity.of(channel.peer_pid), channel)
            self.members.append(member)
            self._selector.register(channel.socket, selectors.EVENT_READ, member)

    def _hear(self, member: Member) -> None:
        assert member.channel is not None
        try:
            received = member.channel.receive()
        except EOFError:
            self._drop(member)
            return
        for message in received:
            if isinstance(message, messages.StatusQuery):
                self.status_queries.append((member, message))
            elif isinstance(message, messages.Dismiss):
                self._let_go(member, message.reason)
            elif not isinstance(message, State) or self._place(member, message):
                member.hear(message)

    def _let_go(self, member: Member, problem: str) -> None:
        if problem and member.heartbeat is not None:
            raise GuardFailure(f"the guard's thread in rank {member.state.rank} failed with {problem}")
        if member.heartbeat is not None:  # it has moved on to another job
            self.ranks = {rank: other for rank, other in self.ranks.items() if other is not member}

    def _place(self, member: Member, state: State) -> bool:
        """Give the member the role that it claims. Return whether it is free."""
        if not member.ancestors:
            member.ancestors = [state.parent_pid, *procfs.ancestors(state.parent_pid)]
            member.send(messages.Welcome(os.getpid()))
        if state.rank is not None and self.ranks.setdefault(state.rank, member) is not member:
            member.send(messages.Dismiss(_SAME_RENDEZVOUS))
            return False
        if state.rank is not None and member.heartbeat is None:
            member.become_rank()
            self.absentees.pop(state.rank, None)
            if member.pidfd is not None:
                self._selector.register(member.pidfd, selectors.EVENT_READ, member)
        if state.launcher:
            self.launcher = member
        if state.plan is not None:
            self._follow(state.plan, member)
        return True

    def _follow(self, plan: Plan, member: Member) -> None:
        if self.plan is None:
            others = range(plan.world_size) if plan.world_size > 1 else ()
            self.absentees = {rank: Member() for rank in others if rank not in self.ranks}
            self.folder = procfs.link(f"/proc/{member.process.pid}/cwd")
            self.take_census()
        if self._owner is None and plan.owner_pid and plan.owner_pid in member.ancestors:
            self._owner = Identity.of(plan.owner_pid)
        self.plan = plan

    def _drop(self, member: Member) -> None:
        assert member.channel is not None
        self._selector.unregister(member.channel.socket)
        self.members.remove(member)
        member.hang_up()
        if member.heartbeat is None:
            if member.has_crashed():
                self.crashed_helpers.append(member)
            member.close_files()

    def _check_alive(self, member: Member) -> None:
        if not member.notice_exit(self._has_run_out_of_memory):
            return
        if member.pidfd is not None:
            self._selector.unregister(member.pidfd)
        while member.channel and member.channel.has_data():  # its last words
            self._hear(member)

    def _has_run_out_of_memory(self) -> bool:
        """The sentinel shares the ranks' cgroup."""
        kills, before = cgroup.count_oom_kills(os.getpid()), self._oom_kills[0]
        return kills is not None and before is not None and kills > before
