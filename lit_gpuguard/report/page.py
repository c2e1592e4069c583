"""A report as one self-contained HTML page. It has no script, and every text is escaped."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from lit_gpuguard.diagnosis import stacks
from lit_gpuguard.diagnosis.evidence import Collective, Rank, Stack
from lit_gpuguard.diagnosis.words import count, duration, name_ranks, place
from lit_gpuguard.report import text
from lit_gpuguard.report.model import Report, state_of

_COLUMNS = 9
_MOST_ROWS = 24
_TICKS_PER_RANK = 32
_LABELLED_UP_TO = 32
DOCTYPE = "<!doctype html>"
_STYLE = """
:root { color-scheme: light dark; --bad: #d1242f; --wait: #d4a72c; --calm: #8c959f; --line: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
code, pre { font: 13px/1.4 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere }
table { border-collapse: collapse } th { text-align: left; white-space: nowrap }
td, th { padding: .3rem .6rem; border-bottom: 1px solid var(--line); vertical-align: top }
small, .note { color: var(--calm) } small { display: block } .scroll { overflow-x: auto } .scroll td { font-size: 13px }
.cause, .culprit > th, .culprit > summary { color: var(--bad); font-weight: 600 }
.fix { border-left: 4px solid #2da44e; padding: .4rem .8rem; background: #2da44e18 }
.parts { background: #d1242f22 } .unfinished { font-weight: 700 } summary { cursor: pointer }
.lane { position: relative; margin-left: 5rem; background: #8881; height: var(--h); margin-bottom: var(--gap) }
.lane i, .lane u { position: absolute; height: 100% } .lane i { width: 1px; background: var(--calm) }
.lane u { right: 0; background: var(--wait); opacity: .7 } .lane.culprit { height: 14px; background: #d1242f22 }
.lane.culprit u { background: var(--bad) } .lane.culprit b { color: var(--bad); font-weight: 700 }
.lane b { position: absolute; left: -5rem; font: 11px/14px system-ui }
.axis { display: flex; justify-content: space-between; margin-left: 5rem }
.incident { border-left: 4px solid var(--wait); border-bottom: 1px solid var(--line); padding: .5rem .8rem }
.incident.failed { border-left-color: var(--bad) } .incident summary span:nth-child(2) { font-weight: 600 }
.incident summary { display: grid; grid-template-columns: repeat(auto-fit, minmax(13rem, 1fr)); gap: 0 1rem }
.incident summary small { grid-column: 1 / -1 } .incident span, .incident small { overflow-wrap: anywhere }
"""


def render(report: Report) -> str:
    verdict, culprits = report.verdict, set(report.verdict.culprit_ranks)
    rows = "".join(
        f"<tr{_marked(row.ranks, culprits)}><th>{name_ranks(row.ranks) if row.ranks else 'at'}</th>"
        f"<td>{_text(row.what)}<br><code>{_text(row.code)}</code></td></tr>"
        for row in text.verdict_rows(report)[:_MOST_ROWS]
    )
    sections = {
        "From the log": _pre(report.quotes),
        "Timeline": _timeline(report.evidence.ranks, culprits),
        "Collectives": _histories(report, culprits),
        "Stacks": _stacks(report.evidence.ranks, culprits),
    }
    return "\n".join([
        _begin(text.TITLES[verdict.cause]),
        f'<p class="cause">gpuguard: {verdict.cause.value}</p><h1>{_text(verdict.summary)}</h1><table>{rows}</table>',
        *(f"<p>{_text(line)}</p>" for line in verdict.details),
        *(f'<p class="fix"><b>Fix:</b> {_text(advice)}</p>' for advice in verdict.advice),
        *(f"<h2>{title}</h2>{body}" for title, body in sections.items() if body),
        "</html>\n",
    ])  # fmt: skip


def render_incidents(folder: str, incidents: list[tuple[dict[str, Any], str]]) -> str:
    """Each comes as ``gpuguard incidents --json`` prints it, and with its whole text. The newest is shown first."""
    blocks = []
    for incident, whole in reversed(incidents):
        what = incident["cause"] or f"warning: {incident['warning']}"
        cells = [text.time_of_day(incident["time"]), incident["name"], what, incident["outcome"]]
        resume = f'<p class="fix">{_text(incident["resume"])}</p>' if incident["resume"] else ""
        blocks.append(
            f'<details class="incident {"failed" if incident["cause"] else "warned"}"><summary>'
            + "".join(f"<span>{_text(cell)}</span>" for cell in cells)
            + f"<small>{_text(incident['summary'])}</small></summary>"
            + f"{_pre(whole.splitlines())}{resume}<small>{_text(incident['folder'])}</small></details>"
        )
    heading = f"<h1>{count(len(incidents), 'incident')} under {_text(folder)}</h1>"
    return "\n".join(
        [_begin("incidents"), heading, '<p class="note">Open one for its whole text.</p>', *blocks, "</html>\n"]
    )


def _begin(title: str) -> str:
    return (
        f'{DOCTYPE}<html lang="en"><meta charset="utf-8">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>gpuguard: {title}</title><style>{_STYLE}</style>"
    )


def _timeline(ranks: list[Rank], culprits: set[int]) -> str:
    """The standstill gets a fixed width, so that the last steps still show after a long wait."""
    if not ranks:
        return ""
    ages = {rank.rank: [call.age_s for call in rank.collectives[-_TICKS_PER_RANK:]] for rank in ranks}
    span_s = max(0.01, *(max([rank.stalled_s, *ages[rank.rank]]) for rank in ranks))
    standstill_s = max(0.0, min(min([rank.stalled_s, *ages[rank.rank]]) for rank in ranks))
    still_share = 20 if standstill_s else 0

    def from_right(age_s: float) -> str:
        if age_s < standstill_s:
            return f"{still_share * max(age_s, 0.0) / standstill_s:.1f}%"
        return f"{still_share + (100 - still_share) * (age_s - standstill_s) / max(span_s - standstill_s, 1e-6):.1f}%"

    is_crowded = len(ranks) > _LABELLED_UP_TO
    lanes = []
    for rank in ranks:
        is_culprit = rank.rank in culprits
        crowded_out = any(abs(rank.rank - culprit) < 12 for culprit in culprits)
        label = f"<b>rank {rank.rank}</b>" * (is_culprit or not is_crowded or not (rank.rank % 32 or crowded_out))
        ticks = "".join(f'<i style="right:{at}"></i>' for at in dict.fromkeys(map(from_right, ages[rank.rank])))
        lanes.append(
            f'<div class="lane{" culprit" * is_culprit}" title="rank {rank.rank}: {state_of(rank)}">'
            f'{label}<u style="width:{from_right(rank.stalled_s)}"></u>{ticks}</div>'
        )
    end = f"all stand still for {duration(standstill_s)} (not to scale)" if standstill_s else "the end"
    height, gap = (max(1, min(8, 512 // len(ranks))), 0) if is_crowded else (14, 3)
    return (
        '<p class="note">A row per rank. A tick is a collective, and a bar is time with no progress.</p>'
        f'<div style="--h:{height}px;--gap:{gap}px">{"".join(lanes)}</div>'
        f'<div class="axis note"><span>{duration(span_s)} before the end</span>'
        f"<span>{end}</span></div>"
    )


def _histories(report: Report, culprits: set[int]) -> str:
    by_group: dict[str, dict[int, dict[int, Collective]]] = defaultdict(lambda: defaultdict(dict))
    for rank in report.evidence.ranks:
        for call in (call for call in rank.collectives if call.peer is None):
            by_group[call.group][rank.rank][call.seq] = call
    parted_in, parted_at = report.verdict.divergence or (None, None)
    tables = []
    for name in sorted(by_group, key=lambda name: name != parted_in)[:8]:
        group = report.evidence.groups.get(name)
        histories = {rank: by_group[name].get(rank, {}) for rank in (group.members if group else by_group[name])}
        waits = [call.seq for calls in histories.values() for call in calls.values() if not call.finished]
        mark = parted_at if name == parted_in else min(waits, default=None)
        tables.append(f"<p>Group {_text(name)}</p>{_history_table(histories, mark, culprits)}")
    note = '<p class="note">Ranks with the same history share a row. Red marks where they part; bold is unfinished.</p>'
    return note + "".join(tables) if tables else ""


def _history_table(histories: dict[int, dict[int, Collective]], mark: int | None, culprits: set[int]) -> str:
    numbers = sorted({seq for calls in histories.values() for seq in calls})
    start = numbers.index(mark) - 3 if mark is not None and mark in numbers else len(numbers) - _COLUMNS
    numbers = numbers[max(0, start) :][:_COLUMNS]
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, calls in histories.items():
        alike["".join(_cell(calls.get(seq), seq == mark) for seq in numbers)].append(rank)
    rows = [
        f"<tr{_marked(ranks, culprits)}><th>{name_ranks(ranks)}</th>{cells}</tr>"
        for cells, ranks in sorted(alike.items(), key=lambda item: culprits.isdisjoint(item[1]))[:_MOST_ROWS]
    ]
    head = "".join(f'<th class="{"parts" * (seq == mark)}">{seq or "now"}</th>' for seq in numbers)
    return f'<div class="scroll"><table><tr><th>call</th>{head}</tr>{"".join(rows)}</table></div>'


def _cell(call: Collective | None, is_marked: bool) -> str:
    classes = f"{'parts' * is_marked} {'unfinished' * bool(call and not call.finished)}"
    if call is None:
        return f'<td class="{classes}">&ndash;</td>'
    frame = stacks.user_frame(call.frames) if stacks.is_users_call(call.frames) else None
    site = f"{frame.file.rpartition('/')[2]}:{frame.line}" if frame else ""
    return f'<td class="{classes}">{_text(call.op)}<small>{_text(call.shape)}</small><small>{_text(site)}</small></td>'


def _stacks(ranks: list[Rank], culprits: set[int]) -> str:
    alike: dict[tuple[str, Stack], list[int]] = defaultdict(list)
    for rank in ranks:
        alike["", rank.failure.frames if rank.failure else rank.stack].append(rank.rank)
        for child in rank.children:
            alike["child processes of ", child.failure.frames if child.failure else child.stack].append(rank.rank)
    blocks: list[str] = []
    for (whose, stack), numbers in sorted(alike.items(), key=lambda item: (culprits.isdisjoint(item[1]), item[0][0])):
        if stack:
            frame = stacks.user_frame(stack) if stacks.is_users_call(stack) else None
            where = place(frame) if frame else stacks.activity(stack) or place(stack[0])
            opening = f"<details{_marked(numbers, culprits)}{' open' * (not blocks)}>"
            title = f"<summary>{whose}{name_ranks(numbers)}: {_text(where)}</summary>"
            blocks.append(f"{opening}{title}{_pre(text.stack_lines(stack))}</details>")
    return "".join(blocks[: 4 * _MOST_ROWS])


def _marked(ranks: Iterable[int], culprits: set[int]) -> str:
    return "" if culprits.isdisjoint(ranks) else ' class="culprit"'


def _pre(lines: list[str]) -> str:
    return "<pre>" + "\n".join(map(_text, lines)) + "</pre>" if lines else ""


def _text(value: str) -> str:
    return html.escape(text.harmless(value))
