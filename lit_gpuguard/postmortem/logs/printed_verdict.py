"""What the guard itself printed into a log. It knew far more than the rest of the log shows."""

from __future__ import annotations

import re

from lit_gpuguard.diagnosis.evidence import Frame
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.postmortem.logs.facts import LogFacts, PrintedVerdict
from lit_gpuguard.report.text import BLAME_LABEL, CAUSE_LABEL, FIX_LABEL, NOTHING_ENDED, TITLES

_CAUSES = {title: cause for cause, title in TITLES.items()}
_HEADING = re.compile(rf"gpuguard: ({'|'.join(_CAUSES)})\. (.*)", re.IGNORECASE)
_REMARK = re.compile(r"gpuguard: (notice|warning)\b.*", re.IGNORECASE)
_LINE_OF_REMARK = re.compile(rf"ranks? \d|{FIX_LABEL}", re.IGNORECASE)
_TIME = re.compile(r"Time: [^.]+\.", re.IGNORECASE)
_LAST_LINE = re.compile(rf"{NOTHING_ENDED}|Ended \d|Ending \d|The run goes on|Dumps: ", re.IGNORECASE)
_WORK_LABELS = ("rescued:", "last checkpoint:", "resume:", "the rescue could not be written:")
_OUTCOME = re.compile(r"gpuguard: ((?:giving up: |ending \d|the job is being stopped |this node has a copy ).*)", re.I)
_SURVIVED = re.compile(r"gpuguard: .*\bgoes on\b", re.IGNORECASE)
"""The guard quotes an error that ended nothing."""
_BLAME = re.compile(
    rf"{BLAME_LABEL}ranks? ([\d, -]+)(?:and \d+ more)?(?: ?at (.+?):(\d{{1,9}}) in ([^.\s]+))?", re.IGNORECASE
)
_MOST_LINES = 60
_MOST_LINES_AFTER_CAUSE = 12
_MOST_IN_A_RUN = 1 << 16


class GuardReader:
    """Reads what the guard printed, a stripped line at a time. Of several of one kind it keeps the last."""

    def __init__(self, facts: LogFacts) -> None:
        self._facts = facts
        self._lines_left = 0
        self._verdict: PrintedVerdict | None = None
        """The one that is being read. Otherwise it is a remark: a notice or a warning."""
        self._remark: list[str] = []
        self._wrapped: list[str] = []
        """The list whose last item goes on in the next line."""
        self._is_past_cause = False
        self._follows_outcome = False

    def feed(self, line: str, is_indented: bool) -> bool:
        """Return whether the line is the guard's. Those quote code and errors, which must not be read as new ones."""
        if heading := _HEADING.search(line):
            self._begin_verdict(_CAUSES[heading[1].lower()], heading[2])
            return True
        if remark := _REMARK.search(line):
            self._begin_remark(remark[1].lower(), remark[0])
            return True
        if self._read_outcome(line) or _SURVIVED.search(line):
            return True
        if not self._lines_left or "traceback (most recent" in line.lower():
            self._lines_left = 0
            return False
        self._lines_left -= 1
        if self._verdict:
            return self._continue(self._verdict, line, is_indented)
        return self._continue_remark(line, is_indented)

    def _begin_verdict(self, cause: Cause, heading: str) -> None:
        summary, brief, place = heading.partition(" Dumps: ")
        verdict = Verdict(cause, [], summary, advice=[])
        earlier = self._facts.printed
        if not brief:
            self._facts.printed = self._verdict = PrintedVerdict(verdict)
            self._lines_left, self._is_past_cause, self._wrapped = _MOST_LINES, False, []
        elif not (earlier and earlier.verdict.summary == summary):
            # The one line for an exception that the program may handle. If it does not, the whole verdict follows.
            verdict.advice = [f"The whole verdict is in its report: `gpuguard explain {place}`."]
            self._facts.printed, self._lines_left = PrintedVerdict(verdict, ended_job=False), 0

    def _read_outcome(self, line: str) -> bool:
        """What became of the job and of its work, where that is no part of a verdict."""
        if outcome := _OUTCOME.search(line):
            text, self._lines_left, self._follows_outcome = f"The guard said: {outcome[1]}", 0, True
        elif self._follows_outcome and line.lower().startswith(_WORK_LABELS):
            text = line
        else:
            self._follows_outcome = False
            return False
        self._facts.outcome = [*self._facts.outcome[-_MOST_LINES_AFTER_CAUSE:], text]
        return True

    def _begin_remark(self, kind: str, line: str) -> None:
        self._remark, self._verdict, self._lines_left = [line], None, _MOST_LINES
        if kind == "notice":
            self._facts.notice = self._remark
        else:
            self._facts.warning = line

    def _continue_remark(self, line: str, is_indented: bool) -> bool:
        is_last = bool(_LAST_LINE.search(line))
        belongs = is_last or bool(_LINE_OF_REMARK.match(line)) or (is_indented and not line.startswith('File "'))
        if belongs:
            self._remark.append(line)
        if is_last or not belongs:
            self._lines_left = 0
        return belongs

    def _continue(self, found: PrintedVerdict, line: str, is_indented: bool) -> bool:
        verdict, lowered = found.verdict, line.lower()
        if lowered.startswith(_WORK_LABELS):
            verdict.details.append(line)
            self._wrapped = verdict.details
        elif self._is_past_cause and _LAST_LINE.search(line):
            found.ended_job = not lowered.startswith(NOTHING_ENDED.lower())
            verdict.details.insert(0, f"The guard printed this verdict during the run. {line}")
            self._wrapped = []
        elif self._is_past_cause and not (self._wrapped and is_indented):
            self._wrapped = []
            return False
        elif lowered.startswith(CAUSE_LABEL.lower()):
            verdict.details += _TIME.findall(line)
            _read_blame(verdict, line)
            self._is_past_cause, self._lines_left, self._wrapped = True, _MOST_LINES_AFTER_CAUSE, []
        elif lowered.startswith(FIX_LABEL.lower()):
            verdict.advice.append(line[len(FIX_LABEL) :])
            self._wrapped = verdict.advice
        elif self._wrapped:
            self._wrapped[-1] += f" {line}"
        else:
            found.rows.append(line)
        return True


def _read_blame(verdict: Verdict, line: str) -> None:
    if blame := _BLAME.search(line):
        for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", blame[1]):
            verdict.culprit_ranks += range(int(first), int(last or first) + 1)[:_MOST_IN_A_RUN]
        verdict.location = Frame(blame[2], int(blame[3]), blame[4]) if blame[2] else None
