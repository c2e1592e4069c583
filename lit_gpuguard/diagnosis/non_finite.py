"""The verdict of ``on_nan="stop"``, from what each rank has found in its own step."""

from __future__ import annotations

import re
from collections.abc import Sequence

from lit_gpuguard.diagnosis.evidence import Origin
from lit_gpuguard.diagnosis.verdict import Cause, Verdict
from lit_gpuguard.diagnosis.words import name_ranks, name_some, place, ranks_do

_ADVICE = {
    r"(r?true_?)?r?div(ide)?|reciprocal": "Keep the divisor away from zero, as with `.clamp(min=1e-8)`.",
    r"(nan)?mean|std|var": "The tensor was empty, or had one element. Skip the term where its mask selects nothing.",
    r"r?sqrt|.*norm(alize)?|r?pow|cdist": "Keep the argument above zero: `(x.square().sum(-1) + 1e-12).sqrt()`, "
    "or `F.normalize(x, eps=1e-6)`.",
    r"log(2|10|1p|it)?|xlogy": "Keep the argument above zero, as with `.clamp(min=1e-8)`.",
    r"exp(m1)?": "It overflows. Clamp the argument, or compute it in float32.",
    r"a(rc)?(cos|sin|tanh)": "Clamp the argument to within (-1 + 1e-6, 1 - 1e-6).",
    r"(log_)?softmax|.*attention.*": "A row was masked out altogether. Leave one entry of each row unmasked.",
}
_OTHER_ADVICE = "Look at this operation's inputs for zeros, and for values too large for their type."
_WHERE = " A `where` or a mask after it does not help, since the gradient is computed for every element."
_NO_LINE_ADVICE = (
    "Look for what changes the gradients after the backward pass, and for state that a step changes as it runs. "
    "`Trainer(detect_anomaly=True)` checks every step, at several times the cost."
)


def explain_origins(origins: Sequence[Origin]) -> Verdict:
    """A rank that has found nothing only got the NaN with the others' gradients."""
    found = [origin for origin in origins if origin.operation or origin.source]
    if not found:
        return _explain_without_line(origins)
    first = found[0]
    alike = [origin.rank for origin in found if (origin.frames[:1], origin.source) == (first.frames[:1], first.source)]
    what, advice = _describe(first)
    details = [f"Called from {place(frame)}: {frame.code}" for frame in first.frames[1:]]
    if others := [origin.rank for origin in found if origin.rank not in alike]:
        details.append(f"In that step, {name_ranks(others)} made one at another line.")
    summary = f"{ranks_do(alike, 'got' if first.source else 'made')} {what}, in step {first.step}."
    location = first.frames[0] if first.frames else None
    return Verdict(Cause.NON_FINITE, alike, summary, [advice], location, [*details, _describe_outcome(first)])


def _describe(origin: Origin) -> tuple[str, str]:
    value = "a NaN" if origin.is_nan else "an infinity"
    if origin.is_weight:
        return (
            f"{value} from the weight `{origin.source}`",
            "An earlier step or an in-place change put it there. Lower the learning rate, and keep the optimizer's "
            "state in float32.",
        )
    if origin.source.startswith("batch"):
        return f"{value} from `{origin.source}`", "The data holds it. Drop or repair that sample in the dataset."
    if origin.source:
        name = origin.source if " " in origin.source else f"`{origin.source}`"
        return f"{value} from {name}", "It was not made in this step. Look at where that tensor is loaded or updated."
    operation = origin.operation.strip("_").removeprefix("linalg_")
    advice = next((text for pattern, text in _ADVICE.items() if re.fullmatch(pattern, operation)), _OTHER_ADVICE)
    if origin.is_gradient:
        return f"{value} in the gradient of `{operation}`", advice + _WHERE
    return f"{value} with `{operation}`", advice


def _explain_without_line(origins: Sequence[Origin]) -> Verdict:
    first = origins[0]
    problem = next((origin.problem for origin in origins if origin.problem), "")
    why = f"The line is unknown: {problem}." if problem else "It did not recur when the step was traced."
    culprits = [first.rank] if len(origins) == 1 else []
    summary = f"The gradients of step {first.step} are not finite."
    return Verdict(Cause.NON_FINITE, culprits, summary, [_NO_LINE_ADVICE], details=[why, _describe_outcome(first)])


def _describe_outcome(origin: Origin) -> str:
    reached = f"It has reached the gradient of {name_some(origin.parameters)}. " if origin.parameters else ""
    return reached + origin.outcome
