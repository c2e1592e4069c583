"""The fix for a collective that only some ranks called. It is specific only where the evidence shows the cause."""

from __future__ import annotations

import re

from lit_gpuguard import upstream
from lit_gpuguard.diagnosis.evidence import Collective
from lit_gpuguard.diagnosis.stacks import is_of_gradients, is_users_call, library_frames, public_caller, runs

OPEN_CAUSE = (
    "Every rank must call the same collectives in the same order. One of these calls is extra or missing, "
    "and the evidence does not show why."
)
_FOR_GRADIENTS = (
    "Every rank must run the same number of backward passes. To skip a batch on one rank, run the pass with the loss "
    "`sum(p.sum() for p in model.parameters()) * 0`."
)
_GATHER_EVERYWHERE = (
    "Gathering sharded weights communicates. Make this call on every rank, and then write its result on rank 0 alone."
)
# A function on the call's stack, and why it needs every rank. The first row that matches wins.
_BY_CALLER = (
    (upstream.TRAINER_SAVE, "trainer.save_checkpoint must run on every rank; it writes the file on rank 0 alone."),
    (upstream.FABRIC_SAVE, "fabric.save must run on every rank; it writes the file on rank 0 alone."),
    (upstream.METRIC_SYNC, "A metric's compute() gathers from every rank, so every rank must call it."),
    (upstream.LOG_UPDATE, "sync_dist=True must run on every rank, with the same keys in the same order."),
    (
        upstream.LOG_COMPUTE,
        "Every rank must log a value that has sync_dist=True, with the same keys in the same order.",
    ),
    (upstream.LOG_DIR, "Reading trainer.log_dir broadcasts, so every rank must read it."),
    (upstream.BATCH_NORM_FORWARD, "SyncBatchNorm communicates in training mode, so every rank must run this pass."),
    (
        upstream.DDP_FORWARD,
        "A forward pass through DDP communicates, so every rank must run it. To evaluate on one rank, "
        "call the wrapper's `.module`.",
    ),
    (upstream.TENSOR_BACKWARD, _FOR_GRADIENTS),
)
# The same for libraries whose functions have many names: a pattern for "file function".
_BY_PLACE = (
    (r"/fsdp/.*state_dict|checkpoint/state_dict|/tensor/.* full_tensor| save_model$", _GATHER_EVERYWHERE),
    (r"/fsdp/", "A sharded module gathers its weights in each pass, so every rank must run the same modules."),
    (
        r"/transformers/trainer\.py (_maybe_log|_inner_training_loop|_finalize_training|_run_epoch)",
        "Every rank must take the same decisions: have a callback set should_training_stop, should_save and the like "
        "on all ranks in the same step.",
    ),
)
_OTHER_SIZES = "The ranks' models differ in size. If points were added or pruned: "


def advise_on_call(call: Collective, same_operation: bool, is_to_blame: bool) -> list[str]:
    if is_of_gradients(call):
        return [_FOR_GRADIENTS]
    if call.peer is not None:
        return [
            "Each send needs its receive, in the same order on both ranks. Use isend and irecv to exchange both ways."
        ]
    if same_operation and any(frame.function == upstream.FIRST_BROADCAST.name for frame in call.frames):
        return [_OTHER_SIZES + CHANGE_ALIKE]
    if call.frames and not is_users_call(call.frames):
        return [OPEN_CAUSE]
    inner = library_frames(call.frames)
    rule = next((rule for function, rule in _BY_CALLER if runs(inner, function)), None)
    places = [f"{frame.file} {frame.function}" for frame in inner]
    rule = rule or next((rule for pattern, rule in _BY_PLACE if any(re.search(pattern, at) for at in places)), None)
    if rule is None and same_operation and call.size_bytes is not None:
        return [f"{call.op} needs the same size and type on every rank. Pad to one size, or use all_gather_object."]
    if not is_to_blame:
        return [OPEN_CAUSE]
    rule = rule or f"Every rank of the group must call {public_caller(inner) or call.op}, in the same order."
    if rule == _GATHER_EVERYWHERE:
        return [rule]
    if call.rank_check:
        return [f"{rule} Move the call out of the rank check `{call.rank_check}`."]
    return [f"{rule} Find why only some ranks reach this line."]


CHANGE_ALIKE = (
    "Make the change on every rank, inside `with same_on_all_ranks(sum=[gradient_sums, counts], max=[radii]):` from "
    "lit_gpuguard, naming the statistics that decide it. SafeDDP then goes on reducing it; stock DDP does not."
)
