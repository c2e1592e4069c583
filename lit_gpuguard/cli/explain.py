"""``gpuguard explain``"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from lit_gpuguard.cli import add_json_option
from lit_gpuguard.errors import InputError
from lit_gpuguard.postmortem import sources
from lit_gpuguard.report import page, schema, text
from lit_gpuguard.system import log
from lit_gpuguard.system.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", help="a report folder, a folder of dumps or logs, or a log (default: standard input)"
    )
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a page to share")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.path is None and sys.stdin.isatty():
        raise InputError("Name a report folder, a folder of dumps or logs, or a log, or pipe a log in.")
    if arguments.html:
        check_page(arguments.html, arguments.path)
    report = sources.explain(arguments.path or "-")
    print(schema.dumps(report) if arguments.json else text.render(report).rstrip())
    if arguments.html:
        write_page(arguments.html, page.render(report))
    return 0


def write_page(file: Path, html: str) -> None:
    try:
        file.write_text(html, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    say(f"wrote {file}")


def check_page(file: Path, source: str | None) -> None:
    """Only an earlier page is replaced. Any other file may be the input, under another name, or a part of it."""
    if not file.is_file() or not file.stat().st_size:
        return
    is_source = source not in (None, "-") and os.path.exists(source or "") and file.samefile(source or "")
    with log.ignoring(OSError), file.open("rb") as existing:
        if not is_source and existing.read(len(page.DOCTYPE)).lower() == page.DOCTYPE.lower().encode():
            return
    raise InputError(f"--html would overwrite {file}, which is no page. Name another file.")
