"""A job that exists only as observations, for running the supervisor on a fake clock at the real durations."""

from dataclasses import dataclass, field, replace
from typing import Optional

from simulation import ANY_LINE, PLANTED, WAITING

from lit_gpuguard.diagnosis.evidence import Collective, Exit, Frame, Group, History, Rank, Thread
from lit_gpuguard.diagnosis.verdict import RenderedVerdict
from lit_gpuguard.settings import Settings
from lit_gpuguard.supervisor import actions, machine
from lit_gpuguard.supervisor.observation import Depth, Observation, ProcessUsage, Reading, ThreadUsage, Usage
from lit_gpuguard.supervisor.state import Phase, State

GRADIENTS, SCALAR = ("all_reduce", 4000), ("all_reduce", 4)
SITE = "/env/lib/python3.11/site-packages"
SAVING = Frame(f"{SITE}/torch/serialization.py", 1, "save")


@dataclass
class FakeRank:
    """By default it trains, and so makes progress all the time."""

    trains: bool = True
    works: bool = True
    """Whether it uses CPU."""
    at: tuple = (PLANTED,)
    unfinished: Optional[tuple] = None
    """The operation and size of the call that it waits in."""
    finished_calls: int = 5
    group: str = "0"
    """That of its unfinished call. Group 1 has the same members."""
    side_threads: list = field(default_factory=list)
    computes_with_gil: bool = False
    """It cannot be asked about its stream, and only its native stack shows that it is not inside CUDA."""
    pauses: list = field(default_factory=list)
    signal_age_s: float = 0.0
    lingers: bool = False
    """Its clean-up, once that has begun, goes on until the test ends it."""
    is_handling: bool = False
    reading: dict = field(default_factory=dict)
    """Fields of ``Reading``."""
    facts: dict = field(default_factory=dict)
    """Fields of ``Rank``."""


def working(**options):
    return FakeRank(trains=False, **options)


def idle(**options):
    return FakeRank(trains=False, works=False, **options)


def waiting(call=GRADIENTS, **options):
    """Under NCCL its host spins."""
    return FakeRank(trains=False, at=(WAITING, ANY_LINE), unfinished=call, **options)


class FakeJob:
    """Plays the sentinel: it makes the observations that the supervisor asks for, and notes the actions."""

    def __init__(self, *ranks, backend="nccl", timeout_s=1800.0, enforces_timeout=True, **settings):
        self.ranks = list(ranks)
        self.group = Group(tuple(range(len(ranks))), backend, timeout_s, enforces_timeout)
        self.extra = {"settings": Settings(**settings), "exit_requests": []}
        """Fields of ``Observation``."""
        self.state, self.now = State(), 0.0
        self.done = []
        """Each action, with its time."""
        self.phases = [Phase.WATCHING]
        self._progress, self._cpu_s = [0] * len(ranks), [0.0] * len(ranks)
        self._sampled_at = [None] * len(ranks)
        self._sample = self._verdict = None
        self._has_news = False
        """A rank's message wakes the sentinel."""

    def run(self, seconds, tick_s=0.25):
        end = self.now + seconds
        while self.now < end and self.state.phase is not Phase.DONE:
            self._pass_time(0.01 if self._sample or self._verdict or self._has_news else tick_s)
            self.state, todo = machine.step(self.state, self.observe(), self.now)
            self._sample = self._verdict = None
            self._has_news = any(isinstance(action, (actions.Interrupt, actions.Abandon)) for action in todo)
            if self.state.phase is not self.phases[-1]:
                self.phases.append(self.state.phase)
            for action in todo:
                self._carry_out(action)
        return self

    def times_of(self, kind):
        return [time for time, action in self.done if isinstance(action, kind)]

    def actions_of(self, kind):
        return [action for _, action in self.done if isinstance(action, kind)]

    @property
    def ended_at(self):
        return next(iter(self.times_of(actions.Terminate)), None)

    @property
    def verdicts(self):
        reports = self.actions_of(actions.WriteReport)
        return [(report.verdict.cause.value, report.verdict.culprit_ranks) for report in reports]

    def observe(self):
        depth = self._sample.depth if self._sample else Depth.CACHED
        readings = [self._read(number, rank, depth) for number, rank in enumerate(self.ranks)]
        is_running = any(reading.rank.alive for reading in readings)
        return Observation(
            readings, depth=depth, rendezvous=self.group, verdict=self._verdict, is_running=is_running, **self.extra
        )

    def _pass_time(self, seconds):
        self.now += seconds
        for number, rank in enumerate(self.ranks):
            self._progress[number] += rank.trains
            self._cpu_s[number] += seconds * (rank.works and not (rank.unfinished and self.group.backend == "gloo"))

    def _read(self, number, fake, depth):
        threads = [Thread("MainThread", fake.at, True, 100 + number, fake.is_handling), *fake.side_threads]
        rank = Rank(100 + number, threads, rank=number, **{"trainer_call": 1} | fake.facts)
        calls = []
        if fake.unfinished:
            op, size_bytes = fake.unfinished
            calls.append(Collective(fake.group, fake.finished_calls + 1, op, False, size_bytes, frames=fake.at))
        issued = dict.fromkeys("01", fake.finished_calls) | {fake.group: fake.finished_calls + len(calls)}
        history = History(calls, issued, dict.fromkeys("01", self.group), stream_busy=bool(calls))
        reading = Reading(rank, self._progress[number], history=history if rank.joined else None, pauses=fake.pauses)
        if fake.computes_with_gil:
            history.stream_busy = None
            if depth is Depth.NATIVE and number in self._sample.spinning_threads:
                reading.spins_in_cuda = False
        if depth >= Depth.BRIEF:
            self._sampled_at[number] = reading.progress
            thread = ThreadUsage("python", "R" if fake.works else "S", self._cpu_s[number], 0)
            reading.usage = Usage({rank.pid: ProcessUsage("python", {rank.pid: thread}, {})})
        return replace(reading, sampled_at=self._sampled_at[number], signal_age_s=fake.signal_age_s, **fake.reading)

    def _carry_out(self, action):
        self.done.append((self.now, action))
        if isinstance(action, actions.Sample) and (self._sample is None or action.depth > self._sample.depth):
            self._sample = action
        elif isinstance(action, actions.WriteReport):
            self._verdict = RenderedVerdict(action.verdict, "", "", action.ends_job)
        elif isinstance(action, actions.GrantExit):
            self.extra["exit_requests"] = []
        elif isinstance(action, actions.Unwind):
            for rank in self.ranks:
                rank.reading = {"has_unwound": rank.facts.get("leaving", False) and not rank.lingers} | rank.reading
        elif isinstance(action, actions.Interrupt):
            rank = self.ranks[action.rank]
            if not (rank.unfinished and self.group.backend == "nccl"):
                rank.is_handling, rank.reading = True, rank.reading | {"has_unwound": not rank.lingers}
        elif isinstance(action, actions.Abandon):
            self.ranks[action.rank].reading |= {"has_unwound": True}
        elif isinstance(action, actions.Terminate):
            for rank in self.ranks:
                rank.facts = {"exit": Exit(status=124)} | rank.facts
