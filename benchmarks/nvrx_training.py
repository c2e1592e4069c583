"""The tests' training under NVIDIA's resiliency extension, with a heartbeat per batch. Rank 1 blocks at step 3."""

import json
import statistics
import sys
import time

from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

sys.argv[1:] = [json.dumps({"guard": None, "start": "popen", "faults": [["block", "step", 1, 3]]})]

import train  # noqa: E402  (it reads its options on import)

client = RankMonitorClient()


def time_heartbeats(name: str, pause_s: float) -> None:
    micros = []
    for _ in range(300):
        if pause_s:
            time.sleep(pause_s)
        began = time.perf_counter()
        client.send_heartbeat()
        micros.append(1e6 * (time.perf_counter() - began))
    print(f"heartbeat, {name} {statistics.median(micros):.0f} µs", flush=True)


def start(model: train.Model) -> None:
    client.init_workload_monitoring()
    if model.global_rank == 0:
        time_heartbeats("back to back", 0.0)
        time_heartbeats("one call per 5 ms", 0.005)


train.Model.on_train_start = start
train.Model.on_train_batch_start = lambda *_: client.send_heartbeat()
train.main()
