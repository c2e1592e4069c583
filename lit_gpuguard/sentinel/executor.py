"""Carrying out the supervisor's actions. No other part of the sentinel prints, saves or ends anything."""

from __future__ import annotations

import signal
import sys
from functools import singledispatchmethod

from lit_gpuguard.checks.comparison import Checks
from lit_gpuguard.checks.measurements import SilentFault
from lit_gpuguard.diagnosis.verdict import Cause, Outcome, RenderedVerdict, RestartDecision
from lit_gpuguard.launchers import torchrun
from lit_gpuguard.link import channel, messages, ownership
from lit_gpuguard.link.messages import JobSpec
from lit_gpuguard.recovery import retry
from lit_gpuguard.report import folder, outcomes, schema, text
from lit_gpuguard.sentinel import forced_dumps, logger_services, silent_faults, termination
from lit_gpuguard.sentinel.alerter import Alerter
from lit_gpuguard.sentinel.cluster import ClusterLink
from lit_gpuguard.sentinel.incidents import IncidentFolders
from lit_gpuguard.sentinel.kept_work import WorkKeeper
from lit_gpuguard.sentinel.processes import ProcessTable
from lit_gpuguard.sentinel.run_facts import RunFacts
from lit_gpuguard.supervisor import actions
from lit_gpuguard.supervisor.actions import Action, Sample
from lit_gpuguard.system import log, open_files, terminal
from lit_gpuguard.system.deadline import call_within

_SCREEN_WITHIN_S = 2.0
_SHOW_CURSOR = "\x1b[?25h"


class Executor:
    """Has a method for each kind of action."""

    def __init__(self, table: ProcessTable, cluster: ClusterLink) -> None:
        self._table, self._cluster = table, cluster
        self._run = RunFacts(table)
        self._folders, self._alerter, self._checks = (
            IncidentFolders(table, self._run),
            Alerter(table, self._run),
            Checks(),
        )
        self._keeper = WorkKeeper(table)
        self._own_verdict: RenderedVerdict | None = None
        self._unshown = ""
        """The verdict, while it is only with a process that prints it after the ranks' end."""
        self._wrapper: channel.Channel | None = None

    def run(self, todo: list[Action]) -> Sample | None:
        """Carry out the actions. Return the sample to take next, if any asks for one."""
        if any(isinstance(action, actions.Unwind) and not action.is_hang for action in todo):
            self._table.programs_at_work = set()
        samples = [action for action in todo if isinstance(action, Sample)]
        for action in todo:
            if not isinstance(action, (Sample, actions.Publish)):
                log.debug("action: %s", type(action).__name__)
            if not isinstance(action, Sample):
                self._do(action)
        if not samples:
            return None
        deepest = max(samples, key=lambda sample: sample.depth)
        return Sample(deepest.depth, deepest.spinning_threads, all(sample.this_node_only for sample in samples))

    def check(self) -> None:
        """Keep the ranks' work, and compare their measurements. This ends no job, so it needs no supervisor."""
        logger_services.flush_those_of_dead_ranks(self._table)
        self._keeper.follow()
        self._run.follow_pace()
        for line in self._run.find_leftovers_on_gpus():
            print_now(text.harmless(line))
        silent_faults.run(self._checks, self._table, self._cluster, self._warn)

    def close(self) -> None:
        self._finish_writing()
        self._keeper.close()
        if self._own_verdict is None or not self._own_verdict.ends_job:
            self._folders.note_end()
        if path := self._keeper.find_unwritten():
            print_now(self._shorten(f"gpuguard: the rank could not finish {path}. Use the checkpoint before it.\n"))

    @property
    def _spec(self) -> JobSpec:
        assert self._table.spec is not None
        return self._table.spec

    @singledispatchmethod
    def _do(self, action: object) -> None:
        raise NotImplementedError(action)

    @_do.register
    def _publish(self, action: actions.Publish) -> None:
        self._cluster.publish(action)

    @_do.register
    def _answer_status(self, action: actions.AnswerStatus) -> None:
        while self._table.status_queries:
            visitor, query = self._table.status_queries.pop()
            shares = self._checks.slow_rank.waiting_shares()
            job = schema.write_status(action.evidence, self._table.folder, action.paused, query.stacks, shares)
            visitor.send(messages.Status(job | self._run.describe()))

    @_do.register
    def _print(self, action: actions.Print) -> None:
        print_now(text.harmless(action.text))

    @_do.register
    def _give_notice(self, action: actions.Notice) -> None:
        notice = text.render_notice(action.evidence, action.standstill_s, folder.now())
        saved = self._folders.save_notice(action.incident, action.evidence, notice)
        print_now(self._shorten(f"\n{notice}  The run goes on. {saved}\n"))

    @_do.register
    def _write_report(self, action: actions.WriteReport) -> None:
        work = self._keeper.rescue()
        report, place, saved = self._folders.save_report(action, work)
        restart = None
        if self._spec.attempt is not None and action.ends_job and self._has_one_wrapper:
            restart = retry.decide(action.verdict, self._keeper.describe_standing(work), self._spec.attempt)
        self._folders.note_outcome(place, _name_outcome(action.ends_job, restart), work.path if work else "")
        shown = self._shorten(text.render(report))
        self._own_verdict = RenderedVerdict(action.verdict, shown, self._shorten(saved), action.ends_job, restart)
        self._cluster.announce(self._own_verdict)
        self._alerter.tell(report, self._own_verdict, place)

    @_do.register
    def _rescue(self, action: actions.Rescue) -> None:
        """Where this node writes no report: it is told of another's verdict, or the job is taken down from outside."""
        work = self._keeper.rescue()
        if work is not None and (work.is_rescue or work.problem):
            print_now(self._shorten(f"\ngpuguard: {action.reason}.\n{text.render_work(work)}"))

    @_do.register
    def _unwind(self, action: actions.Unwind) -> None:
        verdict = f"{action.verdict.text}  {action.verdict.saved}" if action.verdict else ""
        for number, rank in self._table.registered.items():
            rank.send(messages.Unwind(verdict, action.is_hang, number in action.keeping_status))

    @_do.register
    def _interrupt(self, action: actions.Interrupt) -> None:
        rank = self._table.ranks[action.rank]
        if not rank.owes_stacks or not rank.was_interrupted:  # one that cannot answer must not find a pile of them
            rank.was_interrupted = rank.send(messages.Interrupt())
        if rank.sample.is_stopped:
            rank.identity.send(signal.SIGCONT)

    @_do.register
    def _abandon(self, action: actions.Abandon) -> None:
        rank = self._table.ranks[action.rank]
        rank.send(messages.Abandon())
        if rank.owes_stacks and not rank.state.resting:
            forced_dumps.park_gil_holder(self._table, rank)

    @_do.register
    def _end_workers(self, action: actions.EndWorkers) -> None:
        rank = self._table.ranks[action.rank]
        for worker in self._table.subprocesses_of(rank):
            if not open_files.list_outputs(worker.pid).difference(rank.state.lasting_files):
                worker.identity.send(signal.SIGKILL)

    @_do.register
    def _announce_end(self, action: actions.AnnounceEnd) -> None:
        self._say_what_is_ended(action.reason, len(self._table.living), 0.0)

    @_do.register
    def _show_verdict(self, action: actions.ShowVerdict) -> None:
        unshown, self._unshown = self._unshown, ""
        print_now(unshown)

    @_do.register
    def _deliver(self, action: actions.Deliver) -> None:
        """The verdict is printed by the outermost process of the job that the guard is in.

        That is ``gpuguard run``, else the launcher, else this sentinel. The first two print it after whatever the
        ranks' end makes them print, so that it is the last thing on the screen.
        """
        table, outcome = self._table, action.outcome
        self._cluster.wait_until_all_nodes_know()
        if action.verdict is not self._own_verdict:
            self._rescue(actions.Rescue("this node has a copy of the training state too"))
        children = termination.ChildProcesses([], [])
        if outcome not in (Outcome.NOTHING_ENDED, Outcome.ENDED_ITSELF):
            children = termination.child_processes(table)
        departed = ownership.name_processes(children.departed)
        message = text.render_outcome(action.verdict, outcome, len(table.living), len(children.own), departed)
        is_handed_over = outcome is not Outcome.NOTHING_ENDED and self._hand_over(action, message)
        if is_handed_over and not self._keeper.is_writing:
            self._unshown = message
        else:
            print_now(message)
        if outcome is Outcome.NOTHING_ENDED and self._spec.wrapper and (wrapper := channel.connect(self._spec.wrapper)):
            with wrapper.socket:
                wrapper.send(messages.Ended(action.verdict.verdict, outcome, ""))

    @_do.register
    def _grant_exit(self, action: actions.GrantExit) -> None:
        if not action.job_is_over:  # otherwise the rank holds its exit once more
            self._finish_writing()
        for process in self._table.connected:
            if process.pid == action.pid:
                process.wants_to_exit = False
                process.send(messages.ExitGranted(action.job_is_over))

    @_do.register
    def _terminate(self, action: actions.Terminate) -> None:
        """Speak first. Where the main process is a container's first, its end is the sentinel's too."""
        table = self._table
        self._finish_writing()
        if action.reason:
            stuck = [rank for rank in table.living if not rank.state.has_unwound]
            self._say_what_is_ended(action.reason, len(stuck), action.spares_last_s)
        if sys.stderr.isatty():
            print_now(_SHOW_CURSOR)  # rich's progress bar hides it, and gets no chance to undo that
        termination.terminate(table, action.culprits, action.spares_last_s)
        logger_services.flush_those_of_dead_ranks(table)

    @_do.register
    def _quit_launcher(self, action: actions.QuitLauncher) -> None:
        launcher = self._table.launcher
        if launcher is not None and not launcher.state.notebook:
            launcher.send(messages.Quit())

    def _say_what_is_ended(self, reason: str, ranks: int, spares_last_s: float) -> None:
        own, departed = termination.child_processes(self._table, spares_last_s)
        if ranks or own:
            print_now(text.render_ending(ranks, len(own), reason, ownership.name_processes(departed)))

    def _hand_over(self, action: actions.Deliver, message: str) -> bool:
        """Tell the processes that wait for the ranks. Return whether one of them will print the verdict."""
        spec, launcher = self._spec, self._table.launcher
        shown = action.verdict
        ended = messages.Ended(shown.verdict, action.outcome, message, text.render_brief(shown), shown.restart)
        ranks = self._table.ranks.values()
        ended = ended._replace(
            ranks=tuple(rank.identity for rank in ranks),
            gpus=tuple(rank.state.gpu_uuid for rank in ranks if rank.state.gpu_uuid),
            parent=None if self._passes_failure_on(shown) else self._table.owner,
        )
        # The command goes on under torchrun and in a notebook. So may a launcher's script, such as a sweep.
        ends_command = not (spec.under_torchrun or spec.from_notebook or (launcher and not spec.attempt))
        is_taken = False
        if spec.wrapper:
            self._wrapper = channel.connect(spec.wrapper)  # it waits until this closes, as the sentinel exits
            is_sent = self._wrapper is not None and self._wrapper.send(
                ended if ends_command else ended._replace(text="")
            )
            is_taken = is_sent and ends_command
        if launcher is not None:
            is_taken |= launcher.send(ended._replace(text="") if is_taken else ended)
        return is_taken

    def _passes_failure_on(self, shown: RenderedVerdict) -> bool:
        """Lightning's launcher raises a rank's exception again, and a sweep may catch that and go on."""
        is_in_fit = any(rank.state.checkpoint for rank in self._table.registered.values())
        return is_in_fit and shown.verdict.cause is Cause.RANK_EXCEPTION

    def _finish_writing(self) -> None:
        """Call it before the last rank can go. SLURM and a container's end take the sentinel with that rank."""
        if not self._own_verdict or not (self._own_verdict.restart and self._own_verdict.restart.next_attempt):
            self._alerter.wait_for_senders()
        if problem := self._keeper.finish_writing():
            print_now(f"gpuguard: the rescue could not be written: {problem}.\n")

    @property
    def _has_one_wrapper(self) -> bool:
        """A wrapper cannot restart a job of which it has started only some ranks."""
        return len({rank.state.spec.wrapper for rank in self._table.registered.values() if rank.state.spec}) <= 1

    def _warn(self, fault: SilentFault) -> None:
        if self._own_verdict is None or not self._own_verdict.ends_job:
            warning = text.render_warning(fault, folder.now())
            place, saved = self._folders.save_warning(warning)
            shown = self._shorten(f"{warning}  The run goes on. {saved}\n")
            print_now(f"\n{shown}")
            self._alerter.warn(fault, shown, place)

    def _shorten(self, message: str) -> str:
        """Make paths relative to the ranks' working directory."""
        return message.replace(f" {self._table.folder}/", " ") if len(self._table.folder) > 1 else message


def _name_outcome(ends_job: bool, restart: RestartDecision | None) -> str:
    if not ends_job:
        return outcomes.WENT_ON
    if restart is not None:
        return outcomes.RESTARTED if restart.next_attempt else outcomes.GIVEN_UP
    if allowed := torchrun.count_allowed_restarts():
        return outcomes.RESTARTED if torchrun.count_restarts() < allowed else outcomes.GIVEN_UP
    return outcomes.ENDED


def print_now(message: str) -> None:
    with log.ignoring(TimeoutError):  # nobody reads the pipe
        call_within(_SCREEN_WITHIN_S, lambda: terminal.write(message))
