"""Making observations. The sampler collects what is asked for, and leaves every judgement to the supervisor."""

from __future__ import annotations

import socket
from concurrent.futures import ThreadPoolExecutor

from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Child, GpuUser, MemoryUse, Rank, Thread
from lit_gpuguard.diagnosis.words import name_ranks
from lit_gpuguard.gpu import nccl_log, nvml
from lit_gpuguard.link import ownership
from lit_gpuguard.sentinel import forced_dumps, history_readers, rank_checks, sockets, stack_readers, termination, usage
from lit_gpuguard.sentinel.cluster import ClusterLink
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.sentinel.tracked_process import LastSample, Role, TrackedProcess
from lit_gpuguard.sentinel.unregistered import find_unregistered_ranks
from lit_gpuguard.supervisor.actions import Sample
from lit_gpuguard.supervisor.observation import Depth, ExitRequest, Observation, Reading
from lit_gpuguard.system import open_files, procfs

_STACKS_WITHIN_S = 0.7
_HISTORY_WITHIN_S = 6.0
_CRASH_REMEMBERED_S = 300.0
_MOST_CHILDREN = 64
_READERS_AT_ONCE = 8


class Sampler:
    """Asks the job's processes, reads ``/proc`` and NVML, and puts what it gets into an ``Observation``."""

    def __init__(self, table: ProcessTable, cluster: ClusterLink) -> None:
        self._table, self._cluster = table, cluster
        self._host = socket.gethostname()

    def observe(self, sample: Sample | None) -> Observation:
        """Make an observation, after taking the sample if there is one. With none it costs next to nothing."""
        table, depth = self._table, sample.depth if sample else Depth.CACHED
        spins_in_cuda = {}
        if sample is not None:
            with self._cluster.sampling(sample):
                spins_in_cuda = self._take(sample)
        spec = table.spec
        assert spec is not None
        readings = [self._read(number, process) for number, process in sorted(table.ranks.items())]
        for reading in readings:
            reading.spins_in_cuda = spins_in_cuda.get(reading.rank.rank)
        if Depth.BRIEF <= depth < Depth.FINAL:
            self._add_usage(readings)
        crash_stacks, table.crash_stacks = table.crash_stacks, []
        return Observation(
            readings,
            spec.settings,
            depth,
            rendezvous=spec.group,
            store_port=spec.store.port if spec.store else None,
            has_one_slurm_task_per_node=spec.under_slurm and len(spec.local_ranks or ()) == 1,
            notes=self._add_details(readings) if depth >= Depth.FULL else [],
            unregistered=sorted(table.unregistered),
            local_ranks=spec.local_ranks or (),
            cluster=self._cluster.observe(),
            verdict=self._cluster.take_verdict(),
            exit_requests=[self._describe_request(process) for process in table.connected if process.wants_to_exit],
            crash_stacks=crash_stacks,
            has_status_query=bool(table.status_queries),
            is_running=table.is_running,
            is_orphaned=table.was_orphaned,
            has_launcher=table.launcher is not None,
            launcher_signal=_find_launcher_signal(table.launcher),
            is_wrapped=spec.wrapper is not None,
            rank_is_notebook=any(process.state.notebook for process in table.ranks.values()),
        )

    def _take(self, sample: Sample) -> dict[int, bool]:
        """Renew the processes' samples. Returns, by rank, whether a spinning thread was found inside CUDA."""
        table, depth = self._table, sample.depth
        assert table.spec is not None
        find_unregistered_ranks(table, table.spec)
        table.refresh_descendants()
        ranks, everyone = table.living, [*table.living, *table.subprocesses]
        if depth is Depth.FINAL:
            forced_dumps.release_gil(table, sample.spinning_threads)
            forced_dumps.dump_stacks(table, everyone)
        else:
            for process in everyone:
                stat = process.identity.stat
                state = stat.state if stat else ""
                process.sample = LastSample(process.progress, is_stopped=state == "T", is_traced=state == "t")
            responsive = self._ask(everyone, full=depth >= Depth.FULL)
            table.wait_until(
                lambda: not any(p.owes_history and p.sample.threads for p in responsive), _HISTORY_WITHIN_S
            )
            _read_from_outside(everyone if depth >= Depth.FULL else ranks)
        for rank in table.ranks.values():
            rank.sample.children = self._describe_children(rank, depth)
            rank.sample.lock = usage.find_lock_wait(rank.pid, rank.sample.polled_lock) if rank.alive else None
            rank.sample.is_writing = rank.alive and _is_writing(rank)
        return self._look_into_spins(sample.spinning_threads) if depth is Depth.NATIVE else {}

    def _ask(self, processes: list[TrackedProcess], full: bool) -> list[TrackedProcess]:
        """Wait for the stacks of those that have answered every earlier question, and return those."""
        responsive = [process for process in processes if not process.owes_stacks and not process.sample.is_stopped]
        for process in processes:
            process.ask(full)
        self._table.wait_until(lambda: not any(process.owes_stacks for process in responsive), _STACKS_WITHIN_S)
        return responsive

    def _look_into_spins(self, threads: dict[int, int]) -> dict[int, bool]:
        ranks = self._table.ranks
        numbers = [number for number in threads if number in ranks and ranks[number].owes_stacks]
        with ThreadPoolExecutor(_READERS_AT_ONCE) as pool:
            found = pool.map(lambda number: stack_readers.is_inside_cuda(ranks[number].pid, threads[number]), numbers)
            return dict(zip(numbers, found))

    def _describe_children(self, rank: TrackedProcess, depth: Depth) -> list[Child]:
        registered = {process.identity: process for process in self._table.subprocesses_of(rank)}
        children = []
        for process in registered.values():
            failure = process.failure
            if failure and not process.channel and failure.age_s < _CRASH_REMEMBERED_S:
                children.append(Child(process.pid, failure=failure, name=process.state.name))
        for identity in sorted(rank.descendants)[:_MOST_CHILDREN]:
            stat = identity.stat
            if stat is None or stat.state == "Z":
                continue
            name, sample = "", LastSample()
            if identity in registered:
                name, sample = registered[identity].state.name, registered[identity].sample
            lock = usage.find_lock_wait(identity.pid, sample.polled_lock)
            name = name or procfs.short_command(identity.pid)
            children.append(Child(identity.pid, sample.threads, stopped=stat.state == "T", lock=lock, name=name))
        if depth >= Depth.FULL:
            unread = [child for child in children if child.name.startswith("python") and not child.threads]
            for child, threads in zip(unread, _read_stacks([child.pid for child in unread])):
                child.threads = threads
        return children

    def _read(self, number: int, process: TrackedProcess) -> Reading:
        state, sample, heartbeat = process.state, process.sample, process.heartbeat
        signal, signal_age_s = process.last_signal
        rank = Rank(
            pid=process.pid,
            threads=sample.threads,
            failure=process.failure,
            exit=process.exit,
            stopped=sample.is_stopped and process.alive,
            lock=sample.lock,
            rank=number,
            host=self._host,
            hook=heartbeat.hook if heartbeat else None,
            step=heartbeat.step if heartbeat else None,
            trainer_call=state.trainer_call,
            in_trainer_call=state.in_trainer_call,
            joined=state.joined,
            leaving=state.leaving,
            tearing_down=state.tearing_down,
            launched_others=self._table.has_launched_others(process),
            signal=signal,
            children=sample.children,
            refused_calls=state.refused_calls,
            device=state.device,
            memory=state.memory or process.memory,
        )
        tree = [process, *self._table.subprocesses_of(process)]
        return Reading(
            rank,
            process.progress,
            sampled_at=sample.progress,
            history=sample.history,
            final_history=process.final_history,
            pauses=[pause for member in tree if member.channel for pause in member.state.pauses],
            signal_age_s=signal_age_s,
            can_answer=process.role is Role.RANK and not state.resting,
            is_traced=sample.is_traced,
            is_frozen=process.frozen_at is not None,
            is_registered=process.role is Role.RANK,
            has_answered=sample.has_answered,
            handles_ctrl_c=state.handles_ctrl_c,
            is_writing=sample.is_writing,
            stream_busy=sample.stream_busy,
            has_unwound=state.has_unwound,
        )

    def _add_usage(self, readings: list[Reading]) -> None:
        traffic = sockets.read_traffic()
        for reading in readings:
            process = self._table.ranks[reading.rank.rank]
            if process.alive:
                descendants = {identity.pid for identity in process.descendants}
                reading.usage = usage.read_usage(reading.rank, descendants, process.state.gpu_uuid, traffic)

    def _add_details(self, readings: list[Reading]) -> list[str]:
        """Add each rank's GPU, NCCL's warnings and the rank checks. Returns the notes for the verdict."""
        ranks, notes = [reading.rank for reading in readings], []
        for reading in readings:
            rank, history = reading.rank, reading.history or reading.final_history
            if rank.device:
                rank.gpu = nvml.describe(self._table.ranks[rank.rank].state.gpu_uuid)
                rank.gpu_users = self._list_other_users(self._table.ranks[rank.rank])
            if rank.alive and rank.failure is None:
                rank.memory = (rank.memory or MemoryUse())._replace(host=procfs.count_resident_bytes(rank.pid))
            if history:
                history.collectives = [c._replace(rank_check=rank_checks.find(c.frames)) for c in history.collectives]
                rank.nccl_warnings = nccl_log.read_warnings(history.environment.get("NCCL_DEBUG_FILE"), rank.pid)
        warned = next((rank for rank in ranks if rank.nccl_warnings), None)
        if warned:
            notes.append(f"NCCL on rank {warned.rank} warned: {warned.nccl_warnings[0]}")
        unread = [rank.rank for rank in ranks if rank.alive and not (rank.threads or rank.leaving)]
        if unread:
            notes.append(f"The stacks of {name_ranks(unread)} could not be read; `gpuguard doctor` says why.")
        return notes

    def _list_other_users(self, rank: TrackedProcess) -> list[GpuUser]:
        """In a container, an old driver gives the host's pids. The rank's own is then missing, and none is of use."""
        users = nvml.list_users(rank.state.gpu_uuid)
        if not any(user.pid == rank.pid for user in users):
            return []
        ranks = {process.pid: number for number, process in self._table.ranks.items()}
        others = [user for user in users if user.pid != rank.pid]
        return [
            GpuUser(procfs.describe(user.pid), (user.memory_mib or 0) << 20, ranks.get(user.pid)) for user in others
        ]

    def _describe_request(self, process: TrackedProcess) -> ExitRequest:
        # A rank that asks while it is not exiting runs Lightning's observer of the other ranks.
        is_exiting = process.state.leaving
        return ExitRequest(process.pid, not is_exiting, is_exiting and self._table.has_launched_others(process))


def _is_writing(rank: TrackedProcess) -> bool:
    """A program's files count while the rank stands in a call to it, as it does for a video encoder."""
    outputs = open_files.list_outputs(rank.pid)
    if stacks.talks_to_program(next((thread.frames for thread in rank.sample.threads if thread.main), ())):
        for program in rank.descendants:
            if not ownership.is_fork(program) and not termination.is_build(program):
                outputs |= open_files.list_outputs(program.pid)
    return bool(outputs.difference(rank.state.lasting_files))


def _read_from_outside(processes: list[TrackedProcess]) -> None:
    """Get the stacks and histories of those that have not answered."""
    living = [process for process in processes if process.alive]
    silent = [process for process in living if not process.sample.threads]
    for process, threads in zip(silent, _read_stacks([process.pid for process in silent])):
        process.sample.threads = threads
    for process in living:
        sample = process.sample
        if sample.history is None and not (sample.is_stopped or sample.is_traced):
            sample.history = history_readers.read_history(process.pid, process.state)


def _read_stacks(pids: list[int]) -> list[list[Thread]]:
    with ThreadPoolExecutor(_READERS_AT_ONCE) as pool:
        return list(pool.map(stack_readers.read_with_py_spy, pids))


def _find_launcher_signal(launcher: TrackedProcess | None) -> str | None:
    """A launcher tells of Ctrl-C. SIGTERM ends it without a word."""
    if launcher is None:
        return None
    return launcher.last_signal[0] or (None if launcher.identity.alive else "SIGTERM")
