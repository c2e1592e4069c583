"""The threestudio plugin, against a small launcher of the same shape, and against the real one if it is at hand."""

import os
import shutil
import sys
import zipfile

import pytest
from conftest import count_gpus
from harness import PROGRAMS, RIG, ROOT, line_of

from lit_gpuguard.cli import main


@pytest.fixture
def studio(lab):
    shutil.copytree(PROGRAMS / "studio", lab.folder, dirs_exist_ok=True)
    lab.script("trainer: {max_steps: 3, enable_progress_bar: false, enable_checkpointing: false}\n", "config.yaml")
    lab.environment["PYTHONPATH"] += f":{PROGRAMS}"
    assert main(["install-threestudio", str(lab.folder)]) == 0
    return lab


def launch(studio, ranks, *entries, config="config.yaml", **options):
    return studio.start(studio.folder / "launch.py", config, ranks, *entries, **options)


def test_installing_is_one_file_and_can_be_repeated_and_undone(studio):
    folder = str(studio.folder)
    assert main(["install-threestudio", folder]) == 0
    assert os.listdir(studio.folder / "custom") == ["gpuguard.py"]
    assert main(["install-threestudio", folder, "--uninstall"]) == 0 and not os.listdir(studio.folder / "custom")
    theirs = studio.script("print('mine')", "custom/gpuguard.py")
    assert main(["install-threestudio", folder, "--uninstall"]) == 2 and theirs.exists()
    assert main(["install-threestudio", str(studio.folder / "threestudio")]) == 2


@pytest.mark.parametrize(
    ("ranks", "entries", "expected"),
    [
        pytest.param(2, [], "SafeDDP ModelSummary, group=True", marks=pytest.mark.oldest),
        (1, ["trainer.strategy=safe_ddp"], "SingleDeviceStrategy HangWatchdog ModelSummary, group=False"),
        (1, ["trainer.strategy=ddp"], "DDPStrategy HangWatchdog ModelSummary, group=True"),
        (2, ["gpuguard.even_steps=true"], "SafeDDP EvenSteps ModelSummary, group=True"),
        (1, ["gpuguard.enabled=false"], "SingleDeviceStrategy ModelSummary, group=False"),
    ],
)
def test_which_guard_runs(studio, ranks, entries, expected):
    studio.assert_healthy(job := launch(studio, ranks, *entries), is_guarded="gpuguard.enabled=false" not in entries)
    assert job.output.replace("RichModelSummary", "ModelSummary").count(f"runs with {expected}") == ranks, job.output


def test_a_saved_config_with_no_entries_runs_without_the_plugin(studio):
    studio.assert_healthy(launch(studio, 1))
    (studio.folder / "custom/gpuguard.py").unlink()
    (studio.folder / ".had-sentinel").unlink()
    studio.assert_healthy(job := launch(studio, 1, config="outputs/trial/parsed.yaml"), is_guarded=False)
    assert "gpuguard" not in job.output.replace(str(ROOT), "")


def test_the_example_block_is_saved_and_the_first_config_wins(studio):
    studio.script(
        (studio.folder / "config.yaml").read_text() + (ROOT / "examples/threestudio.yaml").read_text(), "a.yaml"
    )
    studio.assert_healthy(launch(studio, 1, "gpuguard.report_dir=first", config="a.yaml"))
    assert "barrier_timeout: 20min" in (studio.folder / "outputs/trial/parsed.yaml").read_text()
    second = launch(studio, 1, "tag=second", "system.geometry_convert_from=outputs/trial/parsed.yaml").wait()
    assert f"Reports go to {studio.folder}/outputs/second/gpuguard/" in second.output


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("gpuguard.barier_timeout=5min", "Did you mean 'barrier_timeout'"),
        ("gpuguard.hang_timeout=soon", "not a positive duration"),
        ("gpuguard=5min", "block of entries"),
    ],
)
def test_a_mistake_stops_the_run_before_the_system_is_built(studio, entry, message):
    job = launch(studio, 1, entry).wait()
    assert job.status == 1 and message in job.output and "building the system" not in job.output


def test_the_urls_of_notify_are_not_saved(studio):
    studio.assert_healthy(launch(studio, 1, "gpuguard.notify=json://127.0.0.1:1/s3cr3t", "gpuguard.rescue=true"))
    saved = (studio.folder / "outputs/trial/parsed.yaml").read_text()
    assert "rescue: true" in saved and "s3cr3t" not in saved


def test_a_hung_prompt_encoder_is_shown_and_the_report_is_in_the_trial(studio):
    job = launch(studio, 2, "system.encoder=block", "gpuguard.barrier_timeout=4s")
    studio.assert_verdict(job, "rank_stalled", [0])
    assert f"faults.py:{line_of('block')}" in job.output and list(
        studio.folder.glob("outputs/trial/gpuguard/*/report.json")
    )


@pytest.mark.parametrize(("fault", "shown"), [("throw", "ValueError: the mesh has no faces"), ("segfault", "SIGSEGV")])
def test_a_crashed_prompt_encoder_gives_its_own_error(studio, fault, shown):
    report = studio.assert_verdict(launch(studio, 1, f"system.encoder={fault}"), "rank_exception", [0])
    assert shown in report["verdict"]["details"][0] and f"faults.py:{line_of(fault)}" in report["verdict"]["details"][1]


def test_an_error_while_the_system_is_built_gets_its_fix(studio):
    report = studio.assert_verdict(
        launch(studio, 2, "system.error=OpenGL 4.4 or later is required"), "rank_exception", [0]
    )
    assert "system.exporter.context_type=cuda" in report["verdict"]["advice"][0]


def test_unused_parameters_get_a_fix_that_works(studio):
    report = studio.assert_verdict(launch(studio, 2, "system.unused=true"), "rank_exception", [0, 1])
    assert "gpuguard.find_unused_parameters=true" in report["verdict"]["advice"][0]
    assert launch(studio, 2, "system.unused=true", "gpuguard.find_unused_parameters=true").wait().status == 0


@pytest.mark.parametrize(
    ("entries", "built"),
    [([], [False, True]), (["system.renderer.context_type=cuda"], [False]), (["gpuguard.prebuild=false"], [])],
)
def test_the_renderers_plugins_are_built_before_the_system(studio, entries, built):
    studio.script("", "nvdiffrast/__init__.py")
    studio.script("def _get_plugin(gl): print('built', gl)", "nvdiffrast/torch.py")
    output = launch(studio, 1, "system.renderer_type=nvdiff-rasterizer", *entries).wait().output
    assert "".join(f"built {gl}\n" for gl in built) + "building the system" in output and output.count("built ") == len(
        built
    )


def test_leftovers_of_an_earlier_run_are_named(studio):
    mark = {"_GPUGUARD_JOB": "gpuguard.job-0123.1.999999999999"}
    orphan = studio.start("sleep", "999", env=mark)
    assert f"{orphan.pid} (sleep 999)" in launch(studio, 1).wait().output and orphan.status is None


needs_the_rig = pytest.mark.skipif(
    not (os.environ.get("THREESTUDIO_DIR") and RIG.exists()), reason="needs THREESTUDIO_DIR and the rig"
)


def run_rig(studio, work, *entries, is_guarded=True, **variables):
    """threestudio's own ``launch.py``, on two ranks. Under ``tests/virtual_gpus/run`` they use NCCL."""
    rig = {"RIG_WORK": str(studio.folder / work), "RIG_JIT": "0", "PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    rig["RIG_CUSTOM"] = str(studio.folder / "custom/gpuguard.py") if is_guarded else None
    return studio.run(RIG, *entries, env=rig | variables)


def tensors_in(checkpoint):
    """As bytes. Unpickling the checkpoint would need threestudio's classes."""
    with zipfile.ZipFile(checkpoint) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "/data/" in name}


@needs_the_rig
def test_the_real_launcher_trains_to_the_weights_of_stock(studio):
    stock, guarded = run_rig(studio, "stock", is_guarded=False), run_rig(studio, "guarded")
    assert (stock.status, guarded.status) == (0, 0) and "gpuguard: on." in guarded.output, guarded.output
    assert "gpuguard: warning" not in guarded.output, guarded.output
    assert ("distributed_backend=nccl" in guarded.output) == (count_gpus() > 0)
    files = [next((studio.folder / work).rglob("last.ckpt")) for work in ("stock", "guarded")]
    expected, found = map(tensors_in, files)
    assert any(expected.values()) and expected == found


@needs_the_rig
@pytest.mark.parametrize(("point", "rank"), [("text_encoder", 0), ("unet", 1)])
def test_a_stall_in_the_real_launcher_gets_its_verdict(studio, point, rank):
    job = run_rig(studio, "work", "gpuguard.barrier_timeout=60", RIG_FAULT=f"{point}:{rank}:hang")
    verdict = studio.assert_verdict(job, "rank_stalled", [rank])["verdict"]
    assert verdict["location"] and "LEFTOVER" not in job.output, job.output
