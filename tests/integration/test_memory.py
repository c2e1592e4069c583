"""Growing memory gets a warning before it is full, and the verdict on a full GPU says where the memory went."""

import pytest
from harness import PROGRAMS

MEMORY = PROGRAMS / "memory.py"
ON_GPU = {"TEST_DEVICE": "cuda"}
SOON = {"checks.growth._PATIENCE_S": 3}


@pytest.mark.gpu(count=1)
@pytest.mark.parametrize(
    ("name", "detail", "fix"),
    [
        pytest.param("outputs", "`kept` grows", "empty it", marks=pytest.mark.nccl_in_ci),
        ("losses", "with their autograd graphs", "`.item()`"),
        ("densifies", "The parameter `means` grows", "Cap the number of points"),
        ("validation", "in validation or test", "lower resolution"),
        ("large", "the step itself", "Lower the batch size"),
        ("fragments", "reserved and unused", "expandable_segments"),
        pytest.param("neighbour", "Another program uses its GPU", "End that process", marks=pytest.mark.virtual_gpus),
    ],
)
def test_the_verdict_says_where_the_memory_went(lab, name, detail, fix):
    job = lab.run(MEMORY, name, "" if name == "neighbour" else "full", env=ON_GPU)
    verdict = lab.assert_verdict(job, "rank_exception", [0])["verdict"]
    assert len(verdict["summary"]) < 80 and detail in verdict["details"][0] and fix in verdict["advice"][0], job.output
    assert ("batch size" in verdict["advice"][0]) == (name == "large")


@pytest.mark.parametrize("name", [pytest.param("outputs", marks=pytest.mark.gpu(count=1)), "on_the_host"])
def test_steady_growth_gets_a_warning(lab, name):
    job = lab.run(
        MEMORY, name, env=ON_GPU if name == "outputs" else {}, constants=SOON | {"checks.memory._EVERY_S": 0.2}
    )
    warning = lab.assert_warning(job, "memory grows")
    assert "full at about step" in warning and "`kept` grows" in warning, warning


@pytest.mark.gpu(count=1)
@pytest.mark.parametrize("name", ["bounded", "cache"])
def test_growth_that_levels_off_gets_none(lab, name):
    lab.assert_healthy(lab.run(MEMORY, name, env=ON_GPU, constants=SOON))
