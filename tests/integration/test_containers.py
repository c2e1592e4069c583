"""Ranks in containers of their own, as under ``srun apptainer exec``, and a shell as a container's first process."""

import http.server
import json
import subprocess
import sys
import threading

import pytest
from harness import GPUGUARD, IMPATIENT, PROGRAMS, free_port

sys.path.append(str(PROGRAMS))
WITH_INIT = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit $?', "sh"]
CONTAINERS = {"pid": WITH_INIT, "user": ["unshare", "--user", "--map-current-user"]}
pytestmark = [
    pytest.mark.root,
    pytest.mark.skipif(subprocess.run(["sh", "-c", "unshare --pid --fork true"]).returncode, reason="needs namespaces"),
]


def start_ranks(lab, kind, env=None, **options):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | (env or {})
    launcher = [*CONTAINERS[kind], sys.executable]
    return [lab.train(launcher, env | {"LOCAL_RANK": rank}, start="popen", ranks=2, **options) for rank in "01"]


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_download_in_another_container_is_healthy(lab, kind):
    from faults import Trickle

    with http.server.HTTPServer(("127.0.0.1", 0), Trickle) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"TEST_URL": f"http://127.0.0.1:{server.server_port}/", "no_proxy": "127.0.0.1"}
        faults = [["download", "step", 1, 3], ["download", "step", 0, 5]]
        jobs = [job.wait() for job in start_ranks(lab, kind, env, faults=faults, constants=IMPATIENT)]
        server.shutdown()
    for job in jobs:
        lab.assert_healthy(job)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_deadlock_between_containers_gets_its_verdict(lab, kind):
    jobs = [job.wait() for job in start_ranks(lab, kind, faults=[["log_synced", "step", 1, 3]])]
    lab.assert_verdict(jobs[0], "collective_mismatch", [1], "log_synced")
    assert jobs[1].status == 124


def test_a_pid_namespace_without_its_own_proc_is_left_unguarded(lab):
    job = lab.train(["unshare", "--pid", "--kill-child", sys.executable], guard="HangWatchdog", ranks=1).wait()
    assert job.status == 0 and "another PID namespace" in job.output and not lab.reports(), job.output


@pytest.mark.parametrize(("fault", "wrapper"), [("block", []), ("kill", [*GPUGUARD, "run", "--"])])
def test_the_alert_is_out_before_the_container_ends(lab, fault, wrapper):
    settings = {"hang_timeout": 3, "on_incident": "sleep 1; cat > alert.json"}
    options = {"guard": "HangWatchdog", "ranks": 1, "settings": settings, "faults": [[fault, "step", 0, 3]]}
    job = lab.train([*WITH_INIT, *wrapper, sys.executable], **options).wait()
    assert json.loads((lab.folder / "alert.json").read_text())["verdict"]["summary"] in job.output
