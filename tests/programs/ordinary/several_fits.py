"""Scripts with several fits that look alike. Each must get its own state, and none is trained twice."""

import lightning.pytorch as pl
import torch
from kit import Classifier, KillAt, batches, case, digest, fit, kill_once, lab, make_trainer, result


def count_batches(name):
    def note(*_):
        with open(lab() / f"batches-{name}", "a") as file:
            file.write(".")

    return pl.callbacks.LambdaCallback(on_train_batch_start=note)


@case
def seeds_that_skip_what_is_done():
    """All fits have one folder, one class and the same data. The restarted script begins with the second."""
    for seed in range(3):
        if not (lab() / f"done{seed}").exists():
            torch.manual_seed(10**9 + seed)
            fit(model := Classifier(), KillAt(20 if seed == 1 else -1))
            result(**{f"seed {seed}": digest(model)})
            (lab() / f"done{seed}").touch()


@case
def ensemble_that_runs_all_again():
    """The first member is skipped, and leaves the random numbers from which the second gets its weights."""
    members = []
    while len(members) < 3:
        members.append(Classifier(torch.nn.Dropout(0.1)))
        fit(members[-1], count_batches(len(members)), KillAt(20 if len(members) == 2 else -1))
    result(members=[digest(member) for member in members], first=(lab() / "batches-1").stat().st_size)


@case
def two_stages_with_one_logger():
    """The first stage is skipped, and the file has both stages' rows and those of the test between them."""
    logger = pl.loggers.CSVLogger(lab(), version="both")
    first = make_trainer(logger=logger, max_epochs=2)
    first.fit(model := Classifier(), batches(), batches(12))
    first.test(model, batches(12), verbose=False)
    fit(model, KillAt(20), logger=logger)
    result(weights=digest(model), rows=(lab() / "lightning_logs/both/metrics.csv").read_text())


@case
def shape_is_built_at_the_start_of_fit():
    """As in Fantasia3D. The kill comes in the test, and the closing hook has run just once."""

    class Model(Classifier):
        def on_fit_start(self):
            torch.nn.init.zeros_(self.net[0].weight)

        def on_train_end(self):
            with open(lab() / "exports", "a") as file:
                file.write(".")

        def on_test_start(self):
            kill_once()

    fit(model := Model(), count_batches("all")).test(model, batches(12), verbose=False)
    result(weights=digest(model), sizes=[(lab() / name).stat().st_size for name in ("exports", "batches-all")])
