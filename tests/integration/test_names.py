"""``status``, ``incidents`` and alerts tell runs apart, and say what became of each."""

import json
import re
import sys

from harness import GPUGUARD, PROGRAMS, wait_for
from resuming import start

MISTAKES = PROGRAMS / "mistakes.py"
KILL = [["kill", "step", 1, 11]]


def list_incidents(lab):
    return json.loads(lab.run(*GPUGUARD, "incidents", "--json").output)["incidents"]


def test_status_has_each_runs_name_step_and_speed(lab):
    paced = [sys.executable, PROGRAMS / "paced.py", "nowhere", "9999"]
    lab.start(*GPUGUARD, "run", "--name", "strawberry", "--", *paced)
    other = lab.start(*paced, "--token=hunter2hunter2")
    wait_for(lambda: re.search(r"strawberry .* steps/s .*iB", lab.run(*GPUGUARD, "status", "strawberry").output))
    shown = wait_for(lambda: re.search(r"paced.py nowhere 9999 .*", lab.run(*GPUGUARD, "status", other.pid).output))
    assert "hunter2" not in shown.string


def test_incidents_say_what_became_of_each_run(lab):
    run = [*GPUGUARD, "run", "--restarts", "1", "--on-incident", "cat > alert.json", "--name"]
    assert start(lab, [*run, "<b>lucky</b>", "--", sys.executable], faults=KILL).wait().status == 0
    (lab.folder / "fault0-1").unlink()  # a planted fault comes once in each folder
    start(lab, [*run, "buggy", "--", sys.executable], faults=[["throw", "step", 1, 12]]).wait()
    lab.run(MISTAKES, "PlainBackward")
    lab.assert_nothing_left()
    lucky, buggy, warned = list_incidents(lab)
    assert (lucky["name"], lucky["outcome"], lucky["resume"]) == ("<b>lucky</b>", "restarted, then finished", None)
    assert (buggy["name"], buggy["outcome"]) == ("buggy", "given up") and "ckpt_path" in buggy["resume"]
    assert (warned["warning"], warned["outcome"]) == ("replicas differ", "went on, then finished")
    assert warned["name"] == "mistakes.py PlainBackward"
    assert json.loads((lab.folder / "alert.json").read_text())["name"] == "buggy"
    shown = lab.run(*GPUGUARD, "incidents", "--html", "all.html").output
    page = (lab.folder / "all.html").read_text()
    assert shown.count("Resume") == 1 and page.count("<details") == 3 and "<b>lucky" not in page
    assert "newest of 2 incidents" in lab.run(*GPUGUARD, "explain", ".").output

    assert start(lab, ckpt_path=buggy["checkpoint"]["path"]).wait().status == 0
    lab.assert_nothing_left()
    assert (list_incidents(lab)[1]["outcome"], list_incidents(lab)[1]["resume"]) == ("given up, then finished", None)


def test_the_demo_prints_a_clean_verdict_and_a_path_that_explain_opens(lab):
    job = lab.run(*GPUGUARD, "demo", env={"GPUGUARD_LOG_LEVEL": "debug"})
    assert job.status == 0 and "Terminating" not in job.output and "WATCHING" in job.output, job.output
    assert lab.run(*GPUGUARD, "explain", re.search(r"Dumps: (\S+)", job.output)[1]).status == 0


def test_run_returns_with_its_command_although_nothing_is_ended(lab):
    faults = [["block", "step", 1, 3], ["kill", "step", 0, 3]]
    launcher = [*GPUGUARD, "run", "--action", "warn", "--", sys.executable]
    job = lab.train(launcher, start="popen", ranks=2, faults=faults).wait()
    assert job.status and "Nothing was ended" in job.output, job.output
