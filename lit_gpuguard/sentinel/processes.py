"""The job's processes on this node: who they are, and what they say."""

from __future__ import annotations

import os
import selectors
import socket
import time
from collections import deque
from typing import Callable

from lit_gpuguard.link import messages
from lit_gpuguard.link.channel import Channel, has_neighbour
from lit_gpuguard.link.messages import JobSpec, State
from lit_gpuguard.sentinel.exits import OomCounter
from lit_gpuguard.sentinel.tracked_process import Role, TrackedProcess
from lit_gpuguard.system import log, procfs
from lit_gpuguard.system.awake_clock import AwakeClock
from lit_gpuguard.system.procfs import Identity

TICK_S = 0.25
_DESCENDANTS_EVERY_S = 5.0
_MOST_LATE_ROUNDS = 64
_DYING_WITHIN_S = 10.0
_SAME_RENDEZVOUS = "another job here has the same rendezvous, so this one is unguarded. Give it its own MASTER_PORT."


class GuardFailure(Exception):
    """A rank's own part of the guard has failed, so the evidence can no longer be trusted."""


class ProcessTable:
    """Accepts the job's processes, takes in their messages, and notices their deaths. It judges nothing."""

    def __init__(self, key: str, listener: socket.socket, clock: AwakeClock) -> None:
        self.key, self.clock = key, clock
        self.node_id = os.urandom(8).hex()
        """Unlike the key, it differs between any two sentinels of a job."""
        self.spec: JobSpec | None = None
        self.folder = ""
        """The ranks' working directory."""
        self.connected: list[TrackedProcess] = []
        self.ranks: dict[int, TrackedProcess] = {}
        """This node's ranks whose processes are known, dead or alive."""
        self.unregistered: set[int] = set()
        """The ranks of the whole job that have not registered here."""
        self.launcher: TrackedProcess | None = None
        self.status_queries: list[tuple[TrackedProcess, messages.StatusQuery]] = []
        self.crash_stacks: list[str] = []
        """What the guard's ``faulthandler`` has kept from the screen, and no verdict will make up for."""
        self._crashed_subprocesses: deque[TrackedProcess] = deque(maxlen=8)
        self.owner: Identity | None = None
        """The process that has started the ranks and waits for them."""
        self.programs_at_work: set[Identity] | None = None
        """After a failure, those of the ranks' programs that were seen working. Stock Lightning lets them finish."""
        self._was_orphaned = self._shares_node = False
        self._oom_kills = OomCounter(clock)
        self._refreshed_at = clock.now()
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)

    @property
    def registered(self) -> dict[int, TrackedProcess]:
        return {number: process for number, process in self.ranks.items() if process.role is Role.RANK}

    @property
    def living(self) -> list[TrackedProcess]:
        return [process for process in self.ranks.values() if process.alive]

    @property
    def subprocesses(self) -> list[TrackedProcess]:
        return [process for process in self.connected if process.role is Role.SUBPROCESS]

    @property
    def is_running(self) -> bool:
        has_launcher = self.launcher is not None and self.launcher.channel is not None
        return has_launcher or any(process.alive for process in self.registered.values())

    @property
    def was_orphaned(self) -> bool:
        """Whether a rank has lived on after the process that waited for it had died or given up."""
        return self._was_orphaned

    @property
    def has_made_way(self) -> bool:
        """Whether the key has passed to the next launch."""
        return self._listener.fileno() < 0

    def has_launched_others(self, process: TrackedProcess) -> bool:
        return any(process.pid in other.ancestors[:1] for other in self.ranks.values())

    def subprocesses_of(self, rank: TrackedProcess) -> list[TrackedProcess]:
        """Those that have registered, and those that have crashed."""
        pids = {process.pid for process in self.ranks.values()}
        return [
            process
            for process in (*self.subprocesses, *self._crashed_subprocesses)
            if next((pid for pid in process.ancestors if pid in pids), None) == rank.pid
        ]

    def poll(self, timeout_s: float = TICK_S) -> None:
        """Take in what happens within the timeout."""
        self._take_messages(timeout_s)
        for process in self.registered.values():
            process.follow_signals()
            if process.pidfd is None or process.channel is None:
                self._check_alive(process)
            self._check_connected(process)
        self._look_for_neighbours()
        has_given_up = self.launcher is not None and self.launcher.channel is None
        if has_given_up or (self.owner is not None and not self.owner.alive):
            self._was_orphaned |= any(process.identity.alive for process in self.ranks.values())
        if self.clock.now() - self._refreshed_at >= _DESCENDANTS_EVERY_S:
            self.refresh_descendants()

    def wait_until(self, is_done: Callable[[], bool], timeout_s: float) -> bool:
        deadline = self.clock.now() + timeout_s
        while not is_done():
            if self.clock.now() >= deadline:
                return False
            self.poll(0.02)
        return True

    def refresh_descendants(self) -> None:
        self._refreshed_at = self.clock.now()
        others = frozenset((os.getpid(), *(process.pid for process in self.ranks.values())))
        for rank in self.ranks.values():
            current = procfs.descendants(rank.pid, others) if rank.alive else []
            known = {process for process in rank.descendants if process.alive and process.pid not in others}
            rank.descendants = known.union(current)
        self._oom_kills.read()

    def _take_messages(self, timeout_s: float) -> None:
        """Return early for a rank, the launcher or a query. Loader workers come and go too often to look after each."""
        deadline, late_rounds = time.monotonic() + timeout_s, 0
        # Past the deadline it goes on while messages are ready, so that all is known before any of it is judged.
        while late_rounds < _MOST_LATE_ROUNDS and (ready := self._selector.select(deadline - time.monotonic())):
            for key, _ in ready:
                self._dispatch(key)
                if self.status_queries or (key.data and key.data.role in (Role.RANK, Role.LAUNCHER)):
                    deadline = 0.0
            late_rounds += time.monotonic() >= deadline

    def _dispatch(self, key: selectors.SelectorKey) -> None:
        if key.fileobj is self._listener:
            self._accept()
        elif key.fd == key.data.pidfd:
            self._check_alive(key.data)
        elif key.data.channel:
            self._hear(key.data)

    def _accept(self) -> None:
        with log.ignoring(OSError):
            channel = Channel(self._listener.accept()[0])
            process = TrackedProcess(Identity.of(channel.peer_pid), Role.VISITOR, self.clock, channel)
            self.connected.append(process)
            self._selector.register(channel.socket, selectors.EVENT_READ, process)

    def _hear(self, process: TrackedProcess) -> None:
        assert process.channel is not None
        received = process.channel.receive()
        if received is None:
            self._drop(process)
        for message in received or ():
            if isinstance(message, messages.StatusQuery):
                self.status_queries.append((process, message))
            elif isinstance(message, State) and self._is_of_next_launch(process, message):
                return self._make_way(process)
            elif isinstance(message, messages.Detach):
                self._let_go(process, message.reason)
            elif not isinstance(message, State) or self._assign_role(process, message):
                process.hear(message)

    def _is_of_next_launch(self, process: TrackedProcess, state: State) -> bool:
        """Whether a newcomer takes the place of a rank that has finished. Launches on one port share a key."""
        earlier = self.registered.get(state.rank) if state.rank is not None else None
        if process.role is not Role.VISITOR or earlier is None:
            return False
        return earlier.state.leaving or not earlier.identity.alive

    def _make_way(self, newcomer: TrackedProcess) -> None:
        """Give up the key, and hang up. The newcomer then starts a sentinel for its own launch."""
        if not self.has_made_way:
            self._selector.unregister(self._listener)
            self._listener.close()
        self._drop(newcomer)

    def _let_go(self, process: TrackedProcess, problem: str) -> None:
        if problem:
            who = f"rank {process.state.rank}" if process.role is Role.RANK else f"process {process.pid}"
            raise GuardFailure(f"the guard in {who} failed with {problem}")
        self.ranks = {number: other for number, other in self.ranks.items() if other is not process}

    def _assign_role(self, process: TrackedProcess, state: State) -> bool:
        """Give the process the role that it claims. Return ``False`` if another process has that rank already."""
        if process.role is Role.VISITOR:
            process.role = Role.SUBPROCESS
            process.ancestors = [state.parent_pid, *procfs.ancestors(state.parent_pid)]
            process.send(messages.Welcome(os.getpid(), self.node_id))
        if state.rank is not None and process.role is not Role.RANK:
            earlier = self.registered.get(state.rank)
            if earlier is not None and earlier.pid == process.pid:  # its script has closed the first connection
                self._forget(earlier)
            elif earlier is not None:
                process.send(messages.Detach(_SAME_RENDEZVOUS))
                return False
            process.become_rank()
            self.ranks[state.rank] = process
            self.unregistered.discard(state.rank)
            if process.pidfd is not None:
                self._selector.register(process.pidfd, selectors.EVENT_READ, process)
        if state.launcher:
            process.role, self.launcher = Role.LAUNCHER, process
        if state.spec is not None:
            self._follow(state.spec, state.folder, process)
        return True

    def _forget(self, rank: TrackedProcess) -> None:
        if rank.pidfd is not None:
            self._selector.unregister(rank.pidfd)
            os.close(rank.pidfd)
            rank.pidfd = None
        if rank.channel is not None:
            self._drop(rank)
        rank.close_files()

    def _follow(self, spec: JobSpec, folder: str, process: TrackedProcess) -> None:
        if self.spec is None:
            if spec.world_size > 1:
                self.unregistered = set(range(spec.world_size)) - set(self.ranks)
            self.folder = folder
            self.refresh_descendants()
        if self.owner is None and spec.owner_pid and spec.owner_pid in process.ancestors:
            self.owner = Identity.of(spec.owner_pid)
        self.spec = spec._replace(local_ranks=None) if self._shares_node else spec

    def _look_for_neighbours(self) -> None:
        """Ranks in a container of their own have their own sentinel, and so count as another node's."""
        if self.spec and self.unregistered.intersection(self.spec.local_ranks or ()) and has_neighbour(self.key):
            self._shares_node, self.spec = True, self.spec._replace(local_ranks=None)

    def _drop(self, process: TrackedProcess) -> None:
        assert process.channel is not None
        self._selector.unregister(process.channel.socket)
        self.connected.remove(process)
        process.hang_up()
        if process.role is Role.RANK:
            return
        if process.state.wants_crash_stacks and process.crash_signal():
            self.crash_stacks.append(process.stack_text())
        if process.has_crashed():
            self._crashed_subprocesses.append(process)
        process.close_files()

    def _check_alive(self, process: TrackedProcess) -> None:
        if not process.notice_exit(self._oom_kills.has_risen):
            return
        if process.pidfd is not None:
            self._selector.unregister(process.pidfd)
        while process.channel and process.channel.has_data():  # its final history
            self._hear(process)
        if process.crash_signal() and (process.state.wants_crash_stacks or not process.state.in_trainer_call):
            self.crash_stacks.append(process.stack_text())

    def _check_connected(self, rank: TrackedProcess) -> None:
        """A rank closes its socket a moment before it dies. One that lives on without it can no longer be trusted."""
        if rank.hung_up_at is None or not rank.alive or rank.state.leaving or rank.state.resting:
            return
        if self.clock.now() - rank.hung_up_at > _DYING_WITHIN_S:
            raise GuardFailure(f"rank {rank.state.rank} has closed its connection to the sentinel")
