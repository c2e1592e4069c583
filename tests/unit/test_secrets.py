"""No credential leaves in any output, and what a reader needs stays. All secrets here are made up."""

import base64
import json
import os
import random
import string

import pytest
from simulation import simulate

from lit_gpuguard.cli import main
from lit_gpuguard.diagnosis.evidence import Child, Failure, LockWait, LoggedKey, TrainingRecord
from lit_gpuguard.diagnosis.rules import diagnose
from lit_gpuguard.report import folder, page, schema, text
from lit_gpuguard.report.model import KeptWork, Report
from lit_gpuguard.system.files import source_line
from lit_gpuguard.system.secrets import redact

# Each has `{}` for the secret, and comes with what must still be readable.
PLACES = [
    ("403 for url: https://bucket.example.invalid/a.tar?X-Amz-Signature={}&b=1", "bucket.example.invalid/a.tar"),
    ("https://account.example.invalid/x.ckpt?sv=2024&sig={}", "x.ckpt"),
    ("Max retries exceeded with url: /v1/data?key={} (Caused by timeout)", "Caused by timeout"),
    ("s3://me:{}@store.example.invalid/last.ckpt", "store.example.invalid/last.ckpt"),
    ("postgresql+psycopg2://optuna:{}@db.example.invalid:5432/study", "db.example.invalid:5432"),
    ("https://{}@git.example.invalid/repo.git", "git.example.invalid"),
    ("https://hooks.example.invalid/services/T1/B2/{}", "hooks.example.invalid"),
    ("slack://{}/b/c", "slack"),
    ("Authorization: Bearer {}", "Authorization"),
    ("{{'Authorization': 'Basic {}', 'Accept': 'json'}}", "Accept"),
    ('{{"api_key": "{}", "model": "sd"}}', "model"),
    ('download("org/model", token="{}")', "org/model"),
    ("connect(host='db', password='{}')", "host='db'"),
    ('os.environ["WANDB_API_KEY"] = "{}"', "WANDB_API_KEY"),
    ('os.environ.setdefault("HF_TOKEN", "{}")', "HF_TOKEN"),
    ("AWS_SECRET_ACCESS_KEY={} aws s3 cp a b", "aws s3 cp"),
    ("Command '['tool', '--password', '{}']' returned non-zero exit status 1.", "exit status 1"),
    ("curl -u me:{} example.invalid", "example.invalid"),
    ('ftp.login("me", "{}")', "ftp.login"),
    ('requests.get(address, auth=("me", "{}"))', "requests.get"),
    ('wandb.login(key="{}")', "wandb.login"),
    ("Server=db;Pwd={};", "Server=db"),
    ("Pool(host='hooks.slack.com', port=443): exceeded with url: /services/T1/B2/{} (Caused by x)", "hooks.slack.com"),
    ("exceeded with url: /api/webhooks/123/{} (Caused by x)", "Caused by"),
    ("exceeded with url: /bot123456789:AA{}/sendMessage", "exceeded"),
    ("Command '['curl', '-u', 'me:{}', 'x']' returned", "returned"),
    ("sshpass -p {} scp a b", "scp a b"),
    ("password=P@({})! was refused", "refused"),
    ("password = {}", "password"),
    ('OPENAI_KEY = "{}"', "OPENAI_KEY"),
    ("mysql://me:a?b/{}@db.example.invalid/study", "db.example.invalid"),
    ("invalid token: {}", "invalid token"),
    ("-----BEGIN OPENSSH PRIVATE KEY-----\n{}\n-----END OPENSSH PRIVATE KEY-----", "PRIVATE KEY"),
]
PREFIXES = ["hf_", "ghp_", "sk-", "xoxb-", "glpat-", "AIza", "eyJ", "wandb_v1_", ""]
HARMLESS = [
    "undefined symbol: _ZN3c104cuda20CUDACachingAllocator9allocatorE",
    "/home/me/.cache/huggingface/hub/models--a--b/snapshots/5ede9e4bf3e3fd1cb0ef2f7a3fff13ee514fdf06/unet/config.json",
    "GPU-8f3c1d2e-4b5a-6c7d-8e9f-0a1b2c3d4e5f",
    "tcp://127.0.0.1:29500 and https://pytorch.org/docs/stable/elastic/errors.html",
    "s3://bucket/runs/epoch=3-step=1200.ckpt",
    "outputs/fantasia3d/a_ripe_strawberry@20261230-101500/ckpts/last.ckpt",
    "download(name, token=token, password=args.password, max_tokens=77, pad_token='<pad>')",
    "token = tokenizer(prompt)",
    "Unexpected token: expected a number",
    "Missing key(s) in state_dict: 'net.0.weight'. KeyError: 'loss'",
    "StableDiffusion3ControlNetInpaintingPipeline",
    "the forward pass: rank 1",
    "the forward pass: x-y",
    "ckpts/loss_per_token=0.231.ckpt and runs/sig=0.5&lr=0.1/last.ckpt",
    "dbfs://runs/last.ckpt",
    "outputs/ResNet50/CIFAR100/version_12/ckpts",
    'Missing key(s) in state_dict: "cls_token", "pos_embed"',
    "password = getpass.getpass()",
]


def make_secret(rng, length=12):
    """Digits and letters in turn, like a key's."""
    return "".join(rng.choice(string.digits if index % 4 == 1 else string.ascii_letters) for index in range(length))


@pytest.mark.parametrize(("form", "needed"), PLACES)
def test_a_secret_is_known_by_its_place(form, needed):
    for seed in range(20):
        secret = make_secret(random.Random(seed))
        shown = redact(form.format(secret))
        assert secret not in shown and needed in shown and redact(shown) == shown, shown


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_token_is_known_by_its_form(prefix):
    secret = make_secret(random.Random(prefix), 36)
    assert redact(f"the server has refused {prefix}{secret} (401)") == "the server has refused *** (401)"


@pytest.mark.parametrize("line", ["password: Sunshine", "tool --token=Sunshine", "PASSWORD=Sunshine run"])
def test_a_password_may_be_a_word(line):
    assert "Sunshine" not in redact(line)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_nearly_every_unlabelled_key_is_known(encode):
    keys = [encode(random.Random(seed).randbytes(30)).decode() for seed in range(500)]
    assert sum(key in redact(f"refused {key} today") for key in keys) <= 10


def test_the_value_of_a_secret_variable_is_known_anywhere(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "correcthorse")
    assert redact("cannot parse correcthorse") == "cannot parse ***"


@pytest.mark.parametrize("line", HARMLESS)
def test_ordinary_text_stays(line):
    assert redact(line) == line


def test_a_secret_goes_before_its_line_is_cut(tmp_path):
    (tmp_path / "long.py").write_text(f"f({'a' * 180}, '{make_secret(random.Random(0), 40)}')\n")
    assert source_line(str(tmp_path / "long.py"), 1).endswith("'***')")


@pytest.mark.parametrize("seed", range(20))
def test_no_field_of_a_report_lets_a_secret_out(seed, tmp_path):
    rng, planted = random.Random(seed), []

    def tainted():
        planted.append(make_secret(rng))
        return rng.choice(PLACES)[0].format(planted[-1])

    def taint(stack):
        return tuple(frame._replace(code=tainted(), function=tainted()) for frame in stack)

    evidence, _ = simulate(seed, 3, "extra")
    evidence.notes = [tainted()]
    for rank in evidence.ranks:
        rank.threads = [thread._replace(name=tainted(), frames=taint(thread.frames)) for thread in rank.threads]
        rank.collectives = [call._replace(frames=taint(call.frames), rank_check=tainted()) for call in rank.collectives]
        rank.failure = Failure("OSError", tainted(), taint(rank.stack), 1, uncaught=True) if seed % 2 else None
        rank.children = [Child(7, name=tainted(), failure=Failure("OSError", tainted()))]
        rank.lock, rank.pause, rank.host = LockWait(tainted(), 7, tainted()), tainted(), tainted()
        rank.environment, rank.nccl_warnings = {"NCCL_X": tainted()}, [tainted()]
        rank.record = TrainingRecord((LoggedKey(tainted(), "training_step"),))
    work = KeptWork(tainted(), 1, 1, resume=tainted(), problem=tainted())
    report = Report(diagnose(evidence), evidence, tainted(), quotes=[tainted()], work=work)
    folder.save_report(report, tmp_path)
    folder.save_dumps(evidence, tmp_path)
    outputs = [file.read_text() for file in tmp_path.iterdir()]
    outputs += [page.render(report), text.render_notice(evidence, 30, folder.now())]
    outputs.append(json.dumps(schema.write_status(evidence, "/", None, True, {})))
    assert len(outputs) == 8 and [secret for secret in planted if secret in "".join(outputs)] == []


def test_a_log_lets_no_secret_out(tmp_path, capsys):
    secret = make_secret(random.Random(0))
    lines = ["Traceback (most recent call last):", '  File "/home/me/train.py", line 3, in <module>']
    lines += [f'    fetch(token="{secret}")', f"OSError: 403 for https://example.invalid/a?sig={secret}"]
    (tmp_path / "job.log").write_text("\n".join(lines) + "\n")
    for options in ([], ["--json"], ["--html", str(tmp_path / "page.html")]):
        assert main(["explain", str(tmp_path / "job.log"), *options]) == 0
    shown = capsys.readouterr().out + (tmp_path / "page.html").read_text()
    assert secret not in shown and "example.invalid" in shown


def test_a_variable_may_go_while_a_text_is_redacted(monkeypatch):
    monkeypatch.setenv("PASSING", "1")
    names = list(os.environ)
    monkeypatch.delenv("PASSING")
    monkeypatch.setattr(type(os.environ), "__iter__", lambda _: iter(names))
    assert redact("the mesh has no faces") == "the mesh has no faces"
