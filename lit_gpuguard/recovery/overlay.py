"""Putting a copy's changes onto the objects of a script that has started afresh."""

from __future__ import annotations

import os
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from lit_gpuguard.recovery import object_graph, objects, random_state, remnants
from lit_gpuguard.recovery.archive import RankPart
from lit_gpuguard.recovery.object_graph import Changes, Content, Field, ObjectGraph, Path
from lit_gpuguard.recovery.pickles import StateUnpickler
from lit_gpuguard.system import log


class MissingObjectError(LookupError):
    """The script has not built something that the copy has changes for."""


class LoadedState(NamedTuple):
    changes: Changes
    extras: dict[str, Any]


class Overlay:
    """``load`` reads the copy and changes nothing, so a copy that does not fit can still be refused. ``apply`` follows.

    The two can be repeated, to undo what hooks have done since.

    Args:
        is_restart: whether nothing has been edited since the copy. A user who resumes by hand may have changed the
            data or other constants on purpose, so those are then left alone.
    """

    def __init__(self, graph: ObjectGraph, part: RankPart, device: torch.device, is_restart: bool) -> None:
        self._graph, self._part, self._device, self._is_restart = graph, part, device, is_restart
        self._twins: dict[Path, Any] = {}
        """Paths are followed once, before anything has been changed."""

    def load(self) -> LoadedState:
        changes, extras = self._unpickle("fields", self._device)
        contents = self._unpickle("contents", torch.device("cpu"))  # they are copied in place, and need no GPU memory
        fields = changes.fields
        if self._is_restart:
            fields += [field for field in changes.folders if os.path.isdir(field.value) and self._exists(field.owner)]
        contents = [content for content in contents if not content.is_constant or self._wants_constant(content)]
        contents += changes.contents
        for path in [field.owner for field in fields] + [owner for owner, *_ in (*changes.deleted, *changes.remnants)]:
            self._follow(path)
        for content in contents:
            self._follow(content.path)
        return LoadedState(changes._replace(fields=fields, contents=contents), extras)

    def apply_values(self, state: LoadedState, roots: Container[str]) -> None:
        """Put back the tensors that have kept their shape, and the fields of these roots. It builds nothing new."""
        for content in state.changes.contents:
            target = self._follow(content.path)
            if isinstance(target, torch.Tensor) and target.shape == content.value.shape:
                _put_tensor(target, content._replace(requires_grad=target.requires_grad, is_rebound=False))
        for field in state.changes.fields:
            if field.owner[0] in roots:
                self._put_field(field)

    def apply(self, state: LoadedState) -> None:
        changes = state.changes
        self._graph.undo_changes_to_scalars({(id(self._follow(field.owner)), field.name) for field in changes.fields})
        for content in changes.contents:
            _put_content(self._follow(content.path), content)
        for field in changes.fields:
            self._put_field(field)
        for owner, steps, value in changes.remnants:
            remnants.put(self._follow(owner), steps, value)
        for owner, name in changes.deleted:
            vars(self._follow(owner)).pop(name, None)

    def _unpickle(self, name: str, device: torch.device) -> Any:
        return StateUnpickler(self._part.read_pickle(name), self._part.read_storage, self._follow, device).load()

    def _follow(self, path: Path) -> Any:
        if path not in self._twins:
            try:
                self._twins[path] = self._graph.follow(path)
            except LookupError as error:
                raise MissingObjectError(f"the script no longer has {object_graph.describe(path)}") from error
        return self._twins[path]

    def _exists(self, path: Path) -> bool:
        with log.ignoring(MissingObjectError):
            self._follow(path)
            return True
        return False

    def _wants_constant(self, content: Content) -> bool:
        if not self._is_restart or not self._exists(content.path):
            return False
        return getattr(self._follow(content.path), "shape", None) == content.value.shape

    def _put_field(self, field: Field) -> None:
        owner = self._follow(field.owner)
        present = objects.read_fields(owner).get(field.name)
        if field.is_same_container and objects.is_refillable(present):
            _refill_nested(present, field.value)
        else:
            objects.write_field(owner, field.name, field.value)
        self._graph.mark_changed(owner, field.name)


def _refill_nested(container: Any, content: Any) -> None:
    """Keep the dicts in a list too. Scripts hold on to an optimizer's parameter groups."""
    if type(container) is list:
        for index, (old, new) in enumerate(zip(container, content)):
            if type(old) is dict and type(new) is dict and "params" in old and old is not new:
                objects.refill(old, new)
                content[index] = old
    objects.refill(container, content)


def _put_content(target: Any, content: Content) -> None:
    if isinstance(target, torch.Tensor):
        _put_tensor(target, content)
    elif objects.is_array(target):
        if target.flags.writeable:
            target[...] = content.value
    else:
        random_state.write(target, content.value)


def _put_tensor(target: torch.Tensor, content: Content) -> None:
    value = content.value
    if content.is_rebound:
        target.data = value
    elif target.shape != value.shape or target.dtype != value.dtype:
        target.data = value.to(target.device)
    elif not (content.is_constant and torch.equal(target, value.to(target.device))):
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(value)
    if target.is_leaf and not target.is_inference():
        target.requires_grad_(content.requires_grad)
