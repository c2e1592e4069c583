"""One guarded call, such as ``fit``, and the work that it does between steps."""

from __future__ import annotations

import math

from lit_gpuguard.system.boundary import contained


class Task:
    """Work that is done now and then. Batches are counted over the whole training."""

    due: float = math.inf
    """``before_batch`` is called before each batch from this one on."""

    def start(self, batch: int) -> None:
        """Training is about to begin or resume, at this batch."""

    def before_batch(self, batch: int) -> None:
        """Do the work, and move ``due``."""

    def after_batch(self) -> None:
        """Undo what ``before_batch`` has set up. It is also called if the batch has failed."""

    def after_training(self) -> None:
        """The last batch is over, and no closing hook has run."""


class GuardedCall:
    """Owns the tasks of one call, and runs those that are due. A framework's adapter tells it where the loop is.

    A step with nothing due pays for one comparison, with ``due``.
    """

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.due = math.inf
        self.has_started = False
        self._begun: list[Task] = []

    def start(self, batch: int) -> None:
        self.has_started = True
        for task in self.tasks:
            task.start(batch)
        self.reschedule()

    def before_batch(self, batch: int) -> None:
        for task in self.tasks:
            if task.due <= batch:
                self._begun.append(task)
                task.before_batch(batch)

    @contained
    def after_batch(self) -> None:
        begun, self._begun = self._begun, []
        for task in begun:
            task.after_batch()
        self.reschedule()

    def after_training(self) -> None:
        if self.has_started:
            for task in self.tasks:
                task.after_training()

    def reschedule(self) -> None:
        """Take note of a task that has changed its ``due``."""
        if self.has_started:
            self.due = min((task.due for task in self.tasks), default=math.inf)
