"""What is written for an incident: the schema, the size of a large report, and the folders that are kept."""

import dataclasses
import json
import types

import pytest
from simulation import simulate, with_real_sizes

from lit_gpuguard.diagnosis.rules import diagnose
from lit_gpuguard.link.messages import JobSpec
from lit_gpuguard.postmortem.sources import explain
from lit_gpuguard.report import folder, schema
from lit_gpuguard.report.model import Report
from lit_gpuguard.sentinel.executor import Executor
from lit_gpuguard.settings import Settings
from lit_gpuguard.supervisor.actions import Notice, WriteReport

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize("kind", schema.KEYS, ids=lambda kind: kind.__name__)
def test_each_field_of_the_evidence_has_its_key(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    assert sorted(schema.KEYS[kind].values()) == sorted(fields)


@pytest.mark.parametrize("fault", ["stall", "extra", "replace"])
def test_a_large_report_is_trimmed_and_explains_to_the_same_verdict(tmp_path, fault):
    evidence, culprit = simulate(5, 48, fault, "nccl")
    report = Report(diagnose(with_real_sizes(evidence)), evidence)
    folder.save_report(report, tmp_path)
    reopened = explain(str(tmp_path))
    assert reopened.verdict == report.verdict and reopened.verdict.culprit_ranks == [culprit]
    assert reopened.evidence.ranks[culprit] == evidence.ranks[culprit]
    frames = [sum(len(call.frames) for call in rank.collectives) for rank in reopened.evidence.ranks]
    assert sorted(frames)[len(frames) // 2] < max(frames) / 10


@pytest.fixture
def executor(tmp_path):
    table = types.SimpleNamespace(spec=JobSpec(Settings(report_dir=str(tmp_path))), folder="/", registered={})
    table.node_id, table.launcher = "node", None
    return Executor(table, types.SimpleNamespace(announce=lambda verdict: None))


def test_the_report_is_saved_although_the_dumps_cannot_be(executor, tmp_path, monkeypatch):
    def fill_the_disk(evidence, place):
        raise OSError("No space left on device")

    monkeypatch.setattr(folder, "save_dumps", fill_the_disk)
    evidence, culprit = simulate(5, 4, "extra")
    executor.run([WriteReport(0, diagnose(evidence), evidence, None, True)])
    assert json.loads(next(tmp_path.glob("*/report.json")).read_text())["verdict"]["culprit_ranks"] == [culprit]


def test_only_the_last_three_notices_keep_their_folders_and_every_report_does(executor, tmp_path):
    evidence, _ = simulate(5, 4, "stall")
    executor.run([Notice(0, evidence, 30.0), WriteReport(0, diagnose(evidence), evidence, None, False)])
    executor.run([Notice(incident, evidence, 30.0) for incident in range(1, 9)])
    assert len(list(tmp_path.iterdir())) == 4 and len(list(tmp_path.glob("*/report.json"))) == 1
