"""``EvenSteps``: all ranks leave each loop together. Each job has two epochs."""

import json

import pytest
from conftest import on_each_device
from harness import PROGRAMS

# The options; the batches trained, the steps and the batches validated, on each rank; and what is left over.
CASES = {
    "even": ({"validation": [[2, 2]], "syncs_each_batch": True}, [12, 12, 4], []),
    "streams": ({"train": [[7, 4]]}, [8, 8, 0], ["3 batches on rank 0"]),
    "lengths": (
        {"train": [[4, 7]], "validation": [[2, 2]], "sized": True},
        [8, 8, 4],
        ["3 batches on rank 1"],
    ),
    "accumulation": ({"train": [[9, 5]], "trainer": {"accumulate_grad_batches": 3}}, [10, 4, 0], ["4 batches"]),
    "val_check_interval": (
        {"train": [[9, 5]], "validation": [[2, 2]], "trainer": {"val_check_interval": 2}},
        [10, 10, 8],
        ["4 batches on rank 0"],
    ),
    "a fraction of the epoch": (
        {"train": [[8, 4]], "validation": [[1, 1]], "sized": True, "trainer": {"val_check_interval": 0.5}},
        [8, 8, 4],
        ["4 batches on rank 0"],
    ),
    "several loaders": (
        {"train": [[5, 3], [2, 4]], "validation": [[1, 1], [2, 2]]},
        [8, 8, 6],
        ["1 batch "],
    ),
    "no batch at all": ({"train": [[3, 0]]}, [0, 0, 0], ["3 batches on rank 0"]),
    "a stop": ({"stop": ["train", 1, 3], "validation": [[2, 2]]}, [3, 3, 2], []),
    "a stop in the last batch": ({"stop": ["train", 0, 6]}, [6, 6, 0], []),
    "a stop in validation": ({"stop": ["validation", 1, 1], "validation": [[2, 2]]}, [6, 6, 2], []),
}
ON_THE_OLDEST = ("streams", "lengths", "a stop")


@on_each_device
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.oldest] * (name in ON_THE_OLDEST)) for name in CASES]
)
def test_the_ranks_leave_together(lab, name, device):
    options, seen, leftovers = CASES[name]
    job = lab.run(PROGRAMS / "uneven.py", json.dumps(options), env={"TEST_DEVICE": device})
    lab.assert_healthy(job)
    assert [json.loads(file.read_text()) for file in lab.folder.glob("seen*.json")] == [seen, seen], job.output
    assert len(set(lab.weights())) == 1
    assert job.output.count("Left over") == len(leftovers) and all(text in job.output for text in leftovers), job.output


def run_uneven(lab, device, **options):
    return lab.run(PROGRAMS / "uneven.py", json.dumps(options), env={"TEST_DEVICE": device})


@on_each_device
@pytest.mark.parametrize("sized", [False, pytest.param(True, marks=pytest.mark.oldest)])
@pytest.mark.parametrize("validation", [[[3, 9]], [[3, 1], [2, 4]]], ids=["one loader", "two"])
def test_each_rank_finishes_its_share_of_the_validation(lab, device, validation, sized):
    job = run_uneven(lab, device, validation=validation, sized=sized)
    lab.assert_healthy(job)
    assert job.output.count(f"counted {sum(map(sum, validation))}") == 2 and "Left over" not in job.output, job.output


@on_each_device
@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"validation": [[3, 9]], "syncs_each_batch": True}, "log with on_step=False"),
        ({"validation": [[0, 2]]}, "at least one batch"),
        ({"validation": [[2, 2], [2, 0], [1, 1]]}, "at least one batch"),
        ({"validation": [[2, 0]], "sized": True}, "at least one batch"),
    ],
    ids=["a collective in each batch", "no batch", "none of one loader", "none, with lengths"],
)
def test_a_share_that_would_hang_is_an_error_with_its_fix(lab, device, options, fix):
    job = run_uneven(lab, device, **options)
    assert job.status != 0 and "EvenStepsError" in job.output and fix in job.output, job.output
    assert "counted" not in job.output and lab.reports()[0]["verdict"]["cause"] == "rank_exception"
