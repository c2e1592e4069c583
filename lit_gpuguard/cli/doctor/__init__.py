"""``gpuguard doctor``"""

from __future__ import annotations

import argparse
import json

from lit_gpuguard.cli import add_json_option
from lit_gpuguard.cli.doctor import gpus, host
from lit_gpuguard.cli.doctor.finding import Level
from lit_gpuguard.diagnosis.words import count
from lit_gpuguard.report.text import harmless
from lit_gpuguard.system import codec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    findings = []
    for check in (host.versions, gpus.examine, host.examine):
        for finding in check():
            findings.append(finding)
            if not arguments.json:
                print(harmless(str(finding)), flush=True)
    problems = sum(finding.level is Level.PROBLEM for finding in findings)
    if arguments.json:
        print(json.dumps({"ok": not problems, "findings": codec.encode(findings)}))
    else:
        print(f"\n{count(problems, 'problem')} found." if problems else "\nNo problem found.")
    return int(problems > 0)
