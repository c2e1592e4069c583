"""Logs written after public reports get the fix that was confirmed there. The logs and answers are model-labelled."""

import csv
import json
import re

import pytest
from harness import ROOT
from log_samples import FINISHED, started
from log_variants import read

from lit_gpuguard.cli import main
from lit_gpuguard.diagnosis.known_errors import LAST_WORDS, SIGNATURES

FOLDER = ROOT / "tests" / "fixtures" / "field"
ANSWERS = list(csv.DictReader((FOLDER / "answers.tsv").read_text().splitlines(), delimiter="\t"))


@pytest.mark.parametrize("answer", ANSWERS, ids=lambda answer: answer["log"])
def test_the_advice_has_the_confirmed_fix(answer, capsys):
    assert main(["explain", str(FOLDER / answer["log"]), "--json"]) == 0
    advice = " ".join(json.loads(capsys.readouterr().out)["verdict"]["advice"])
    assert re.search(answer["fix_regex"], advice, re.IGNORECASE), advice


def test_no_row_matches_an_ordinary_error():
    for row in (*SIGNATURES, *LAST_WORDS):
        assert not re.search(row.pattern, "KeyError: 'loss' in training_step", re.IGNORECASE), row


@pytest.mark.parametrize(("losses", "since"), [("1 nan nan", 20), ("nan 1 nan", 30), ("1 nan 1", None)])
def test_a_loss_that_stays_nan_is_told_of(losses, since):
    steps = "".join(f"step {10 * number} loss={loss}\n" for number, loss in enumerate(losses.split(), 1))
    summary = read(started(2) + steps + FINISHED).verdict.summary
    assert (f"NaN since step {since}" if since else "no error") in summary


def test_a_log_that_stops_gets_only_the_guesses_that_it_supports():
    first_step = "GPU available: True\nEpoch 0: : 0it [00:00, ?it/s]\n"
    assert "collective" not in repr(read(first_step).verdict) and "gpuguard doctor" in repr(read(first_step).verdict)
    assert "collective" in repr(read(started(2) + first_step).verdict)
    built = "Building extension module a...\nLoading extension module a...\niter= 5000, loss=0.1\nRunning validation\n"
    assert "step 5000" in read(built).verdict.summary and "lock" not in repr(read(built).verdict.advice)


def test_another_process_that_fills_the_gpu_is_named():
    message = "CUDA out of memory. Tried to allocate 2.00 MiB. GPU 0 has a total capacity of 24.00 GiB of which 1 MiB "
    message = f"torch.OutOfMemoryError: {message}is free. Process 51 has 19.20 GiB memory in use."
    assert "Process 51" in repr(
        read(f"{message} Including non-PyTorch memory, this process has 4.41 GiB\n").verdict.details
    )
    assert "Another" not in repr(read(f"{message}\n").verdict.details)  # in a container, that is the rank itself
