"""Lists of GPUs that are refused before any process starts."""

import pytest

from lit_gpuguard import LaunchError
from lit_gpuguard.frameworks import launch_checks


@pytest.mark.parametrize(
    ("visible", "indices", "problem"),
    [
        ("0,1", [0, 1, 2], "only 2 are visible"),
        ("0,1", [1, 1], "name a GPU twice"),
        ("0,1,0", [0], "'0' is there twice"),
        ("0,00", [0], "'0' is there twice"),
        ("0;1", [0], "'0;1' is not a GPU's number"),
        ("0,-1,1", [0], "'-1' is not a GPU's number"),
        ("0,GPU-1a", [0], "not of the first entry's kind"),
    ],
)
def test_bad_gpus(clean_environment, visible, indices, problem):
    clean_environment["CUDA_VISIBLE_DEVICES"] = visible
    with pytest.raises(LaunchError, match=problem):
        launch_checks.check_gpus(indices, visible=2)


@pytest.mark.parametrize("visible", ["3, 1", "0,1,", "GPU-1a,GPU-2b", "MIG-1a,MIG-GPU-2b/1/0"])
def test_good_gpus(clean_environment, visible):
    clean_environment["CUDA_VISIBLE_DEVICES"] = visible
    launch_checks.check_gpus([0, 1], visible=2)
    assert len(launch_checks.visibility.entries()) == 2


def test_no_device():
    with pytest.raises(LaunchError, match="no process"):
        launch_checks.check(type("Strategy", (), {"parallel_devices": []}))
