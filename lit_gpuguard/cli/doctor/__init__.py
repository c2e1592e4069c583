"""``gpuguard doctor``"""

from __future__ import annotations

import argparse
import json
import socket
from collections.abc import Iterable
from typing import Callable

from lit_gpuguard.cli import add_json_option
from lit_gpuguard.cli.doctor import extensions, gpus, host
from lit_gpuguard.cli.doctor.finding import Finding, Level
from lit_gpuguard.diagnosis.words import count
from lit_gpuguard.errors import SettingError
from lit_gpuguard.report.text import harmless
from lit_gpuguard.settings import Settings
from lit_gpuguard.system import codec, notifications, secrets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "send a test message to this Apprise URL, or to those in GPUGUARD_NOTIFY"
    parser.add_argument("--notify", metavar="URL", nargs="?", const="", help=about)
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    findings = []
    checks: list[Callable[[], Iterable[Finding]]] = [host.versions, gpus.examine, extensions.examine, host.examine]
    if arguments.notify is not None:
        urls = Settings.resolve(notify=arguments.notify or None).notify
        if not urls:
            raise SettingError("Give --notify a URL, or set GPUGUARD_NOTIFY.")
        checks.append(lambda: [_send_test_message(urls)])
    for check in checks:
        for finding in check():
            findings.append(finding)
            if not arguments.json:
                print(harmless(str(finding)), flush=True)
    problems = sum(finding.level is Level.PROBLEM for finding in findings)
    if arguments.json:
        print(json.dumps({"ok": not problems, "findings": secrets.redact_all(codec.encode(findings))}))
    else:
        print(f"\n{count(problems, 'problem')} found." if problems else "\nNo problem found.")
    return int(problems > 0)


def _send_test_message(urls: tuple[str, ...]) -> Finding:
    failed = notifications.send(urls, f"gpuguard: a test from {socket.gethostname()}", "Incidents will arrive here.")
    if failed:
        fix = "Check the URL's token, and that this machine can reach the service."
        return Finding(Level.PROBLEM, "notify", f"not delivered through: {', '.join(failed)}", fix)
    return Finding(Level.OK, "notify", f"a test message went to {count(len(urls), 'service')}")
