"""What launchers, schedulers and shells say: who took part, who died first, and who stopped the job."""

from __future__ import annotations

import re
import signal

from lit_gpuguard.diagnosis.evidence import Exit
from lit_gpuguard.diagnosis.signatures import CRASHES
from lit_gpuguard.diagnosis.verdict import Cause
from lit_gpuguard.postmortem.logs.facts import MOST_KEPT, WINDOWS_CRASH, Death, Ending, LogFacts

_SIGNALS = {known.value: known.name for known in signal.Signals}
_SIGNAL_BY_WORDS = CRASHES | {"killed": "SIGKILL", "out of memory": "SIGKILL", "terminated": "SIGTERM"}
_IN_WORDS = "(?P<how>" + "|".join(_SIGNAL_BY_WORDS) + ")"
_DEATHS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"\[rank: (?P<local>\d{1,6})\] Child process with PID \d+ terminated with code (?P<how>-?\d+)",  # Lightning
        r"failed \(exitcode: (?P<how>-?\d+)\) local_rank: (?P<local>\d{1,6})",  # torchrun
        r"process (?P<local>\d{1,6}) terminated with (?:signal|exit code) (?P<how>\w+)",  # torch.multiprocessing
        rf"srun: error: \S+ task (?P<task>\d{{1,6}}): {_IN_WORDS}",
        r"srun: error: \S+ task (?P<task>\d{1,6}): Exited with exit code (?P<how>\d+)",
        rf"srun: error: \S+ tasks [\d,-]+: {_IN_WORDS}",
        r"srun: error: \S+ tasks [\d,-]+: Exited with exit code (?P<how>\d+)",
        r"process rank (?P<task>\d{1,6}) with PID \S+ on node \S+ exited on (?P<how>signal \d+)",  # mpirun
        # These two show the command of the last rank, whichever has died.
        r"exits with return code = (?P<how>-?\d+)",  # DeepSpeed
        r"died with <Signals\.(?P<how>\w+)",  # accelerate, and torch.distributed.launch
        rf"^(?:.*: line \d+: +\d+ |\[\d+\][+-]? +(?:\d+ )?){_IN_WORDS}\b",  # a shell, of a script's or a background job
        rf"(?:^|first time\)|\.\.\. ?){_IN_WORDS}(?: \(core dumped\))?$",  # a spinner leaves its line open
        rf"\] Caught signal \d+ \({_IN_WORDS}",  # UCX, which NCCL's plugins load
    )
]
_TIME_LIMIT = Ending(
    "The scheduler ended the job at its time limit.",
    "If the run was still advancing, ask for more time (sbatch --time), or requeue and resume from a checkpoint: "
    "with `#SBATCH --signal=SIGUSR1@90` Lightning does both.",
)
_ENDINGS = [
    (re.compile(pattern, re.IGNORECASE), ending)
    for pattern, ending in (
        (r"DUE TO TIME LIMIT|job killed: walltime|TERM_RUNLIMIT", _TIME_LIMIT),
        (
            r"DUE TO (PREEMPTION|JOB REQUEUE)|TERM_PREEMPT",
            Ending("The scheduler preempted the job.", "Requeue it (sbatch --requeue), and resume from a checkpoint."),
        ),
        (
            r"DUE TO NODE FAILURE|srun: error: Node failure on",
            Ending(
                "The scheduler ended the job because a node failed.",
                "Tell the cluster's administrators, and resume on other nodes (sbatch --exclude).",
                Cause.NODE_UNREACHABLE,
            ),
        ),
        (
            r"\*\*\* (JOB|STEP) .*CANCELLED AT",
            Ending(
                "The job was cancelled through the scheduler.",
                "`sacct -j JOB -o State%30` shows by whom. srun also cancels a step when one of its tasks fails, "
                "so read the other tasks' output too.",
            ),
        ),
        (
            r"Received (1|(Signals\.)?SIGHUP) death signal|got signal: 1\b|closing signal SIGHUP",
            Ending(
                "The launcher got SIGHUP, as when its terminal or SSH session closes, and ended the ranks.",
                "Start the job in tmux or screen, or with setsid. nohup is not enough, "
                "since torchrun installs its own handler for SIGHUP.",
                Cause.RANK_KILLED,
            ),
        ),
        (
            r"Received (15|(Signals\.)?SIGTERM) death signal|got signal: 15\b",
            Ending(
                "The launcher got SIGTERM from outside, and ended the ranks.",
                "Find the sender: a user, the scheduler or the container's runtime. "
                "On several nodes, read the others' logs, since one of them may have failed first.",
            ),
        ),
        (
            r"Received (2|(Signals\.)?SIGINT) death signal|got signal: 2\b",
            Ending("The job was stopped with Ctrl-C.", "If it had hung, run it again under `gpuguard run -- ...`."),
        ),
    )
]
_WORLD_SIZE = re.compile(
    r"starting (?:ddp )?with (\d{1,6}) processes|\bdist_world_size=(\d{1,6})|\bnranks (\d{1,6}) cudadev"
    r"|\(world_size=(\d{1,6}),"
)
_WINDOWS_CRASHES = range(0xC0000000, 0xD0000000)
"""Windows has no signals. A crash gives one of these as the exit status."""
_TABLE_LINE = re.compile(r"(time|host|rank|exitcode|error_file|traceback) *: (.*)")
_TORCHRUN = re.compile(r"torch.distributed.elastic|childfailederror")


class LauncherReader:
    def __init__(self, facts: LogFacts) -> None:
        self._facts = facts
        self._table_rank: int | None = None
        self._is_root_cause = False
        self._mpi_rank: int | None = None
        self._arrivals: set[tuple[int, str]] = set()

    def feed(self, text: str) -> bool:
        """Return whether the line is a launcher's."""
        lowered = text.lower()
        self._facts.has_torchrun |= bool(_TORCHRUN.search(lowered))
        if self._read_table(text) or self._read_mpiruns_table(text):
            return True
        return self._read_ending(text) or self._read_death(text) or self._read_start(lowered)

    def _read_table(self, text: str) -> bool:
        """torchrun's closing table of failures. Unlike its earlier line, that has the global ranks."""
        if "root cause (first observed failure)" in text.lower():
            self._is_root_cause = True
        elif rank := re.search(r"\brank *: (\d{1,6}) \(local_rank", text):
            self._table_rank = int(rank[1])
        elif (code := re.search(r"\bexitcode *: (-?\d{1,10}) \(pid: (\d{1,9})", text)) and self._table_rank is not None:
            death, deaths = Death(self._table_rank, _exit(code[1]), text), self._facts.deaths
            if self._is_root_cause:
                deaths[:] = [death, *(other for other in deaths if not other.is_local)]
            elif int(code[2]) not in self._facts.closed_pids:
                self._add(death)
            self._is_root_cause = False
        else:
            return bool(_TABLE_LINE.match(text)) or text.endswith(".py FAILED")
        return True

    def _read_mpiruns_table(self, text: str) -> bool:
        """Open MPI's two lines on the first process that exited with an error."""
        if name := re.match(r"Process name: +\[\S+,(\d{1,6})\]$", text):
            self._mpi_rank = int(name[1])
        elif (code := re.match(r"Exit code: +(\d{1,9})$", text)) and self._mpi_rank is not None:
            if not self._facts.deaths:  # under torchrun, mpirun's process is a whole node
                self._add(Death(None if self._facts.has_torchrun else self._mpi_rank, _exit(code[1]), text))
        else:
            return False
        return True

    def _read_ending(self, text: str) -> bool:
        ending = next((ending for pattern, ending in _ENDINGS if pattern.search(text)), None)
        if ending and not self._facts.ending:
            self._facts.ending = ending._replace(quote=text)
        if "received sigterm" in text.lower():
            self._facts.sigterm = text
            return True
        return ending is not None

    def _read_death(self, text: str) -> bool:
        facts = self._facts
        if closed := re.search(r"Sending process (\d{1,9}) closing signal", text):
            if len(facts.closed_pids) < MOST_KEPT:
                facts.closed_pids.add(int(closed[1]))
            return True
        found = next(filter(None, (pattern.search(text) for pattern in _DEATHS)), None)
        # After the first death a launcher ends the other ranks, and Lightning also itself: the shell's "Killed".
        if found and all("] Caught signal" in death.quote for death in facts.deaths):
            facts.deaths.clear()  # UCX names no rank, and a launcher may
            local, task = found.groupdict().get("local"), found.groupdict().get("task")
            number = local or (None if facts.has_torchrun else task)  # under torchrun, a task is a whole node
            self._add(Death(int(number) if number else None, _exit(found["how"]), text, is_local=bool(local)))
        return found is not None

    def _read_start(self, lowered: str) -> bool:
        facts = self._facts
        if members := re.findall(r"member: (\d{1,6})/(\d{1,6})", lowered):
            for member, _ in members:
                self._note_arrival(int(member) - 1, lowered.partition("initializing")[0])
            facts.world_size = int(members[0][1])
            return True
        if size := _WORLD_SIZE.search(lowered):  # NCCL gives the size of every group, and the largest is the world
            facts.world_size = max(facts.world_size or 0, int("".join(size.groups(""))))
        return False

    def _note_arrival(self, rank: int, prefix: str) -> None:
        """Two handlers of one logger print the line twice too, but each with a prefix of its own."""
        arrival = (rank, re.sub(r"\d+", "", prefix)[:80])
        if arrival in self._arrivals:
            self._facts.doubled.add(rank)
        elif len(self._arrivals) < 32 * MOST_KEPT:
            self._arrivals.add(arrival)
            self._facts.joined.add(rank)

    def _add(self, death: Death) -> None:
        if not self._facts.ending and len(self._facts.deaths) < MOST_KEPT:
            self._facts.deaths.append(death)


def _exit(how: str) -> Exit:
    """How a process ended, from a status, a signal's number or name, or a shell's words."""
    how = how.lower().replace("signal ", "-")
    if not re.fullmatch(r"-?\d{1,10}", how):
        return Exit(signal=_SIGNAL_BY_WORDS.get(how, how.upper()), out_of_memory="memory" in how)
    status = int(how)
    if status in _WINDOWS_CRASHES:
        return Exit(signal=f"{WINDOWS_CRASH} 0x{status:X}")
    number = -status if status < 0 else status - 128  # a shell adds 128 to the signal's number
    return Exit(signal=_SIGNALS[number]) if number in _SIGNALS else Exit(status=status)
