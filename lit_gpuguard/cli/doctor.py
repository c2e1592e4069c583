"""``gpuguard doctor``"""

from __future__ import annotations

import argparse
import json

from lit_gpuguard.cli import add_json_option, gpu_checks, host_checks
from lit_gpuguard.cli.host_checks import Finding, Level
from lit_gpuguard.diagnosis.words import count
from lit_gpuguard.report.text import harmless
from lit_gpuguard.system import codec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    findings = []
    for check in (host_checks.versions, gpu_checks.examine, host_checks.examine):
        for finding in check():
            findings.append(finding)
            if not arguments.json:
                print(harmless(_render(finding)), flush=True)
    problems = sum(finding.level is Level.PROBLEM for finding in findings)
    if arguments.json:
        print(json.dumps({"ok": not problems, "findings": codec.encode(findings)}))
    else:
        print(f"\n{count(problems, 'problem')} found." if problems else "\nNo problem found.")
    return int(problems > 0)


def _render(finding: Finding) -> str:
    lines = [*finding.text.splitlines(), *([f"Fix: {finding.fix}"] if finding.fix else [])]
    return f"{finding.level.value:<8} {finding.topic:<11} " + f"\n{'':21}".join(lines)
