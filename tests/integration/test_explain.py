"""``gpuguard explain`` on what real jobs leave, and its page in a browser."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from harness import GPUGUARD, PROGRAMS, line_of
from simulation import simulate

from lit_gpuguard.diagnosis.rules import diagnose
from lit_gpuguard.postmortem.sources import explain
from lit_gpuguard.report import page, schema
from lit_gpuguard.report.model import Report


def summary(report):
    return report.verdict.cause, report.verdict.culprit_ranks


def test_a_fresh_report_explains_to_itself(lab):
    report = lab.assert_verdict(lab.train(faults=[["throw", "step", 1, 3]]), "rank_exception", [1])
    assert json.loads(lab.run(*GPUGUARD, "explain", "gpuguard", "--json").output) == report
    for path in (lab.folder, *lab.folder.glob("gpuguard/*/rank0.txt")):
        assert schema.write(explain(str(path))) == report


@pytest.mark.recorder
def test_torchs_own_dumps_of_a_gloo_deadlock(lab):
    assert lab.run(PROGRAMS / "dump_histories.py", 1).status == 0
    pickled, as_json = (explain(str(lab.folder / folder)) for folder in ("pickles", "json"))
    assert summary(pickled) == summary(as_json) == ("collective_mismatch", [1])
    assert pickled.verdict.location.line == line_of("barrier")


def test_text_from_a_log_stays_text(lab):
    attack = '<script>alert(1)</script><img src=x onerror="alert(2)">'
    log = f'Traceback (most recent call last):\n  File "<b>{attack}", line 1, in <i>\n    {attack}\n'
    log += f"ValueError: {attack}\x1b]0;t\x07"
    job = lab.run(*GPUGUARD, "explain", "--html=page.html", stdin=lab.script(log, "run.log"))
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *(name for name, _ in attributes)])
    parser.feed(content := (lab.folder / "page.html").read_text())
    assert not tags & {"script", "img", "onerror", "src", "href"} and "&lt;script&gt;alert(1)" in content
    assert job.status == 0 and "\x1b" not in job.output


def test_the_page_of_512_ranks_is_small_and_renders_in_a_browser(tmp_path):
    evidence, culprit = simulate(3, 512, "extra", "nccl")
    content = page.render(Report(diagnose(evidence), evidence))
    assert content.count('<div class="lane') == 512 and content.count("lane culprit") == 1 and len(content) < 1 << 20
    assert content.count("<tr") < 100 and 'class="parts' in content
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium for the rest")
    (tmp_path / "page.html").write_text(content)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --host-resolver-rules=MAP*~NOTFOUND --dump-dom" + " --no-sandbox" * (
        not os.geteuid()
    )
    command = [browser, *(flag.replace("*", " * ") for flag in flags.split()), f"--user-data-dir={tmp_path}/profile"]
    shown = subprocess.run([*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120)
    assert f"<h1>Rank {culprit} called a collective" in shown.stdout


@pytest.mark.parametrize("name", ["job.log", "link.html", "logs/other.log"])
def test_the_page_never_overwrites_an_input(lab, name):
    content = "RuntimeError: CUDA error: out of memory\n"
    log, _ = (lab.script(content, file) for file in ("job.log", "logs/other.log"))
    os.link(log, lab.folder / "link.html")
    for source, stdin in (("job.log", os.devnull), ("logs", os.devnull), ("-", log)):
        assert lab.run(*GPUGUARD, "explain", source, "--html", name, stdin=stdin).status == 2
        assert (lab.folder / name).read_text() == content
    assert [lab.run(*GPUGUARD, "explain", "job.log", "--html", "page.html").status for _ in range(2)] == [0, 0]
