"""Telling the user: ``notify``, ``on_incident`` and ``gpuguard incidents``. The service runs on loopback."""

import http.server
import json
import re
import shutil
import sys
import threading
import types

import pytest
import resuming
from harness import GPUGUARD, PROGRAMS, ROOT, wait_for

from lit_gpuguard import SafeDDP
from lit_gpuguard.cli import main
from lit_gpuguard.errors import SettingError
from lit_gpuguard.system import notifications

SECRET = "s3cr3t-t0ken"
KILL = [["kill", "step", 1, 3]]


class Service(http.server.ThreadingHTTPServer):
    """Answers only while ``is_awake`` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"json://127.0.0.1:{self.server_port}/{SECRET}?rto=200"
        self.messages, self.is_awake = [], threading.Event()
        self.is_awake.set()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.is_awake.wait()
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def service():
    with Service() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.is_awake.set()
        server.shutdown()


def assert_secret_is_kept(lab):
    assert not [file for file in lab.folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


@pytest.mark.oldest
def test_each_fires_once_and_the_url_is_written_nowhere(lab, service):
    job = lab.train(faults=KILL, settings={"notify": service.url, "on_incident": "cat >> received"})
    report = lab.assert_verdict(job, "rank_killed", [1])
    (message,) = service.messages
    assert "killed rank" in message["title"] and "Rank 1 was killed" in message["message"]
    assert json.loads((lab.folder / "received").read_text())["verdict"] == report["verdict"]
    assert_secret_is_kept(lab)


def test_a_healthy_run_sends_nothing(lab, service):
    lab.assert_healthy(lab.train(settings={"notify": service.url, "on_incident": "touch received"}))
    assert not service.messages and not (lab.folder / "received").exists()


def test_a_service_that_does_not_answer_delays_no_restart_and_hears_what_followed(lab, service):
    service.is_awake.clear()
    launcher = [*GPUGUARD, "run", "--restarts=1", f"--notify={service.url}", "--", sys.executable]
    job = resuming.start(lab, launcher, faults=[*KILL, ["kill", "step", 1, 9]]).wait()
    wait_for(lambda: len(service.messages) == 2)
    texts = " ".join(message["message"] for message in service.messages)
    assert "Restarting the job (1 of 1)." in texts and "Giving up: the job has had its 1 restart." in texts, job.output
    service.is_awake.set()
    lab.assert_nothing_left()
    assert_secret_is_kept(lab)


def test_the_jobs_text_is_never_run(lab):
    source = "from common import *\nBase.loss = lambda *_: {}['$(touch run) `touch run`']\n"
    script = lab.script(source + "make_trainer({'on_incident': 'cat > received'}).fit(Base(), loader())")
    lab.run(script, env={"PYTHONPATH": f"{lab.environment['PYTHONPATH']}:{ROOT}/tests/programs"})
    lab.assert_nothing_left()
    assert "touch run" in (lab.folder / "received").read_text() and not (lab.folder / "run").exists()


def test_a_bad_url_or_a_missing_extra_fails_at_the_start(monkeypatch, capfd):
    with pytest.raises(SettingError, match="URL 1 of notify") as raised:
        SafeDDP(notify=f"nonesuch://{SECRET}")
    assert SECRET not in str(raised.value) + "".join(capfd.readouterr())
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(SettingError, match=r"lit-gpuguard\[notify\]"):
        SafeDDP(notify="json://127.0.0.1:1")


def test_doctor_sends_a_test_message(lab, service):
    job = lab.run(*GPUGUARD, "doctor", "--notify", env={"GPUGUARD_NOTIFY": service.url})
    assert "a test message went to 1 service" in job.output and len(service.messages) == 1, job.output
    assert_secret_is_kept(lab)


def test_incidents_lists_new_reports_and_those_of_the_first_release(lab, capsys):
    lab.assert_verdict(lab.train(faults=KILL, trainer={"default_root_dir": "sweep/trial7"}), "rank_killed", [1])
    old = lab.script("", "gpuguard/20260102-030405-abcd/report.json")
    shutil.copy(min((ROOT / "tests/fixtures/schema-1").rglob("*.json")), old)
    lab.script("{}", "coverage/report.json")
    assert main(["incidents", str(lab.folder), "--json"]) == 0
    first, last = json.loads(capsys.readouterr().out)["incidents"]
    assert first["time"].startswith("2026-01-02T03:04:05") and "sweep/trial7" in last["folder"]
    assert (last["cause"], last["culprit_ranks"], last["step"]) == ("rank_killed", [1], 3)
    assert main(["incidents", str(lab.folder)]) == 0 and "Rank 1 was killed by SIGKILL" in capsys.readouterr().out


@pytest.mark.parametrize("option", ["--notify", "--on-incident"])
def test_ps_does_not_show_a_token_of_the_wrappers(lab, option):
    job = lab.start(*GPUGUARD, "run", option, "json://127.0.0.1:9/madeUpToken", "--", "sh", "-c", "echo up; sleep 99")
    job.wait_for_output("up")
    commands = [" ".join(process.cmdline()) for process in lab.processes()]
    assert any(option in command for command in commands) and "madeUpToken" not in "".join(commands)


def test_a_secret_in_an_exception_or_a_line_reaches_neither_the_report_nor_an_alert(lab):
    source = """
from common import Base, loader, make_trainer
def download(name, password):
    raise OSError("403 for https://store.example.invalid/a?X-Amz-Signature=" + "madeUp" + "Signature")
class Model(Base):
    def training_step(self, batch, index):
        download("model", password="madeUpPassword")
make_trainer({"on_incident": "cat > alert.tmp; mv alert.tmp alert.json"}).fit(Model(), loader())
"""
    job = lab.run(lab.script(source), env={"PYTHONPATH": f"{lab.environment['PYTHONPATH']}:{PROGRAMS}"})
    wait_for((lab.folder / "alert.json").exists)
    texts = [file.read_text() for file in (*lab.folder.glob("gpuguard/*/*"), lab.folder / "alert.json")]
    texts.append(job.output.rpartition("gpuguard: exception")[2])
    assert not re.search("madeUp(Signature|Password)", "".join(texts)) and "store.example.invalid" in texts[-1]


def test_a_long_verdict_is_split_and_discord_gets_plain_text(monkeypatch):
    requests = pytest.importorskip("requests")
    posted = []

    def post(url, data=None, **_):
        posted.append(data)
        return types.SimpleNamespace(status_code=200, content=b"{}", headers={}, text="{}")

    monkeypatch.setattr(requests, "post", post)
    urls = (f"discord://{'1' * 18}/{'a' * 64}", f"pover://{'u' * 30}@{'t' * 30}")
    assert notifications.send(urls, "stall", "in __getitem__ @everyone\n" + "word " * 300) == []
    assert r"\_\_getitem\_\_ \@everyone" in json.loads(posted[0])["content"]
    parts = [part["message"] for part in posted[1:]]  # where Apprise cuts depends on its release
    assert max(map(len, parts)) <= 1024 and "".join(parts).replace(" ", "").count("word") == 300
