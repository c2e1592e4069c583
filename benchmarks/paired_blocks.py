"""One long fit, in which the guard is on and off in turn for a few steps. Usage: MODEL PAIRS PLANTED_MICROSECONDS

A machine's speed drifts within a fraction of a second, so short blocks resolve what whole fits cannot. Off means
the stock hooks, a blocked reporter thread and a stopped sentinel. A planted cost shows that the method can see one.
"""

import contextlib
import json
import math
import os
import random
import signal
import sys
import time

import tiny
import torch
from step_cost import stock_hooks

from lit_gpuguard import SafeDDP
from lit_gpuguard.frameworks.trainer.call import current
from lit_gpuguard.rank.session import session
from lit_gpuguard.system.patching import replaced

MODEL, PAIRS, PLANTED_S = getattr(tiny, sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]) / 1e6
BLOCK, SWITCHING = 16, 4
"""The steps of a block, and how many of them go to the switch and are not timed."""
WARM_UP = 50
"""In blocks."""
rng = random.Random(0)
IS_GUARDED = [True] * WARM_UP + [on for _ in range(PAIRS) for on in rng.sample([False, True], 2)] + [True]


class Switching(MODEL):
    is_guarded = True

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        if IS_GUARDED[len(self.times) // BLOCK] != self.is_guarded:
            self.switch()
        loss = super().training_step(batch)
        busy_until = time.perf_counter() + (PLANTED_S if self.is_guarded else 0.0)
        while time.perf_counter() < busy_until:
            pass
        return loss

    def switch(self) -> None:
        self.is_guarded = not self.is_guarded
        reporter, call = session.reporter, current.get()
        if self.is_guarded:
            self.off.close()
            for task in call.tasks:  # or their work would fall into the steps that are not timed
                task.due += len(self.times) - self.off_since
            call.reschedule()
        else:
            self.off, self.off_since = contextlib.ExitStack(), len(self.times)
            self.off.enter_context(stock_hooks(self.trainer))
            self.off.enter_context(replaced(reporter, "_glance_at", math.inf))
            self.off.enter_context(reporter.inspector._in_torch)
        if self.global_rank == 0:
            os.kill(reporter.sentinel_pid, signal.SIGCONT if self.is_guarded else signal.SIGSTOP)


if __name__ == "__main__":
    # No core is spare, so the sentinel's time comes out of the ranks'.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(os.environ["WORLD_SIZE"])])
    torch.set_num_threads(1)
    tiny.fit(model := Switching(), SafeDDP(), BLOCK * len(IS_GUARDED))
    blocks = {False: [], True: []}
    for index in range(WARM_UP, WARM_UP + 2 * PAIRS):
        times = model.times[BLOCK * index + SWITCHING : BLOCK * (index + 1)]
        blocks[IS_GUARDED[index]].append((times[-1] - times[0]) / (len(times) - 1))
    if torch.distributed.get_rank() == 0:
        print(json.dumps({"step_s": list(zip(blocks[False], blocks[True]))}))
