"""Where a run stood when its memory ran out."""

import pytest

from lit_gpuguard.diagnosis.evidence import Failure, Frame, MemoryUse, Rank
from lit_gpuguard.diagnosis.memory import explain_shortage
from lit_gpuguard.diagnosis.verdict import Cause, Verdict


@pytest.mark.parametrize(
    ("functions", "place"),
    [
        ("eval_sh render training", "the step itself"),
        ("predict_noise train_step", "the step itself"),
        ("render evaluate main", "validation or test"),
        ("on_validation_epoch_end", "validation or test"),
        ("isosurface export_mesh", "export"),
    ],
)
def test_only_a_functions_whole_name_tells_that_it_is_no_training(functions, place):
    frames = tuple(Frame("/project/train.py", 1, name) for name in functions.split())
    failure = Failure("RuntimeError", "CUDA out of memory", frames=frames)
    verdict = explain_shortage(Verdict(Cause.RANK_EXCEPTION, [0], "", []), Rank(0, memory=MemoryUse(0)), failure)
    assert place in verdict.details[0]
