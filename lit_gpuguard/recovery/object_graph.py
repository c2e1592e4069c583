"""Finding what training has changed, in every object that can be reached from the model and its helpers.

A checkpoint holds only what its author has thought of. But a restarted script builds the same objects again, so the
changes since the start of training are all that it lacks. Each object that exists at that start is known by its path
from a root, and the same path leads to its twin in the restarted process.
"""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

import torch

from lit_gpuguard import upstream
from lit_gpuguard.recovery import checksums, fingerprints, objects, random_state
from lit_gpuguard.recovery.masks import has_time
from lit_gpuguard.system import log

Path = tuple[Any, ...]
"""A root's name, and then steps: a field's name, a position in a container, or a dict's key inside a tuple."""

_LONGEST_SEARCHED_CONTAINER = 4096
_DEEPEST_CONTAINER = 8
_MOST_OBJECTS = 100_000
"""For each root, so that a large dataset does not hide the roots after it."""
_SAVED_CONSTANT_BYTES = 8 << 20
"""Small tensors are saved although they have not changed, since a script without a seed would draw others."""
_SUMMED_ON_CPU_BYTES = 16 << 20
_ABSENT = object()


class Field(NamedTuple):
    owner: Path
    name: str
    value: Any
    is_same_container: bool = False
    """The container has been changed in place, so others may refer to it too. The value is then its content."""


class Content(NamedTuple):
    """What a tensor, an array or a random generator holds."""

    path: Path
    value: Any
    requires_grad: bool = False
    is_constant: bool = False
    is_rebound: bool = False
    """The tensor has got other memory, through ``.data``. It may share that with others."""


class Changes(NamedTuple):
    fields: list[Field]
    deleted: list[tuple[Path, str]]
    contents: list[Content]
    folders: list[Field]
    """Unchanged paths with the time of the launch in them. A restart would otherwise write to other folders."""
    remnants: Sequence[tuple[Path, tuple[str, ...], Any]] = ()
    """Parts of fields that cannot be saved whole: the field's owner, the steps from there, and the value."""


@dataclass(eq=False)
class _Known:
    """An object that existed at the start. The reference is weak, so that what the script deletes is freed."""

    path: Path | None
    get: Callable[[], Any]
    signatures: dict[str, Any] = field(default_factory=dict)
    container_ids: dict[str, int] = field(default_factory=dict)
    changed_fields: set[str] = field(default_factory=set)
    fingerprint: object = None
    layout: object = None
    """Where a tensor's values lay."""
    has_changed: bool = False
    is_saved_anyway: bool = False


class ObjectGraph:
    """Make it just before training starts.

    Args:
        roots: where the state lies, by names that are the same after a restart.
        weights: the tensors that are saved whether or not a change shows.
        is_foreign: tells the objects that may be referred to, but whose insides are no state.
    """

    def __init__(self, roots: Mapping[str, Any], weights: Iterable[Any], is_foreign: Callable[[Any], bool]) -> None:
        self.roots = roots
        self.iterators: list[Path] = []
        """Python can neither save nor set how far these have come. The script's variables have a list of their own."""
        self.script_iterators: list[Path] = []
        self._is_foreign = is_foreign
        self._known: dict[int, _Known] = {}
        self._owners: dict[Path, _Known] = {}
        self._holders: list[_Known] = []
        """Tensors, arrays and generators."""
        self._memory_holders: dict[object, Path] = {}
        self._containers: dict[int, tuple[_Known, Path]] = {}
        """By its id at the start, each container's owner and the steps from there."""
        self._folders: list[Field] = []
        self._search()
        for known in self._owners.values():
            self._take_signatures(known)
        for known in filter(None, map(self._find, weights)):
            known.has_changed = True
        self._take_fingerprints()

    def path_of(self, value: Any) -> Path | None:
        known = self._find(value)
        return known.path if known else None

    def path_of_container(self, value: Any) -> Path | None:
        """A new object or hook may share a container with an old one, and must get that very container back."""
        known, steps = self._containers.get(id(value), (None, ()))
        if known is None or known.path is None or (len(steps) > 1 and steps[0] in known.changed_fields):
            return None  # a container that has changed is refilled with copies of those inside it
        with log.ignoring(LookupError, TypeError, StopIteration):
            if (owner := known.get()) is not None and functools.reduce(_take_step, steps, owner) is value:
                return (*known.path, *steps)
        return None

    def path_of_id(self, number: int) -> Path | None:
        """Scripts use ``id(parameter)`` as a key, and the twin has another id."""
        known = self._known.get(number)
        return known.path if known and known.get() is not None else None

    def path_of_memory(self, storage: torch.UntypedStorage) -> Path | None:
        """A tensor that has had this memory from the start, as of the last ``find_changes``."""
        return self._memory_holders.get(_address(storage))

    def owner_at(self, path: Path) -> Any:
        """The object that had this path at the start."""
        return self._owners[path].get()

    def follow(self, path: Path) -> Any:
        """The object at a path. Raises ``LookupError`` if there is none."""
        value = self.roots[path[0]]
        try:
            for step in path[1:]:
                value = _take_step(value, step)
        except (TypeError, StopIteration) as error:
            raise LookupError(path) from error
        return value

    def settle(self) -> None:
        """Call it after the start hooks. No path can be followed after that, and the script may drop any root.

        What those hooks have noted in the script's plain variables is no change, since they run again after a restart.
        """
        self.roots = {name: root for name, root in self.roots.items() if isinstance(root, objects.Attributes)}
        for known in self._owners.values():
            if objects.is_script_scope(known.get()):
                self._take_signatures(known)

    def mark_changed(self, owner: Any, name: str) -> None:
        if known := self._find(owner):
            known.changed_fields.add(name)

    def undo_changes_to_scalars(self, kept: set[tuple[int, str]]) -> None:
        """Give plain attributes their first values again. ``kept`` has the owner's id and the name of those to skip."""
        for known in self._owners.values():
            owner = known.get()
            if owner is None or objects.is_script_scope(owner) or isinstance(owner, objects.Attributes):
                continue
            for name, value in objects.read_fields(owner).items():
                first = known.signatures.get(name, _ABSENT)
                if objects.is_scalar(value) and objects.is_scalar(first) and (id(owner), name) not in kept:
                    objects.write_field(owner, name, first)

    def find_changes(self) -> Changes:
        changes = Changes([], [], self._find_changed_contents(), self._folders)
        for path, known in self._owners.items():
            owner = known.get()
            if owner is None:
                continue
            fields = objects.read_fields(owner)
            for name, value in fields.items():
                if name in known.changed_fields or self._signature(value) != known.signatures.get(name, _ABSENT):
                    known.changed_fields.add(name)
                    is_same = id(value) == known.container_ids.get(name) and objects.is_refillable(value)
                    changes.fields.append(Field(path, name, objects.read_content(value) if is_same else value, is_same))
            if not objects.is_script_scope(owner):
                changes.deleted.extend((path, name) for name in known.signatures.keys() - fields.keys())
        return changes

    def _find(self, value: Any) -> _Known | None:
        known = self._known.get(id(value))
        return known if known is not None and known.get() is value else None

    def _search(self) -> None:
        """Search each root in full before the next, so that what belongs to the model has a path through the model."""
        for name, root in self.roots.items():
            self._register(root, (name,))
        variables: deque[tuple[_Known, Any]] = deque()
        for root in self.roots.values():
            self._search_from(deque([(self._known[id(root)], root)]), variables)
        self._search_from(variables, variables)

    def _search_from(self, queue: deque[tuple[_Known, Any]], variables: deque[tuple[_Known, Any]]) -> None:
        """Functions and classes are put off into ``variables``, since they lead to everything in the script."""
        most_known = len(self._known) + _MOST_OBJECTS
        while queue:
            known, value = queue.popleft()
            if known.path is None or self._is_foreign(value):
                continue
            if _holds_content(value):
                known.layout = _layout(value)
                self._holders.append(known)
                if not isinstance(value, torch.Tensor):
                    continue
            if isinstance(value, Iterator) and not objects.is_resource(value):
                (self.script_iterators if queue is variables else self.iterators).append(known.path)
            if not objects.has_fields(value) or len(self._known) > most_known:
                continue
            self._owners[known.path] = known
            for name, item in objects.read_fields(value).items():
                if _is_always_saved(value, name):
                    known.changed_fields.add(name)
                    continue
                if _is_folder_of_launch(item):
                    self._folders.append(Field(known.path, name, item))
                for path, found in self._objects_in(item, (*known.path, name)):
                    if isinstance(found, objects.CONTAINERS):
                        self._note_container(found, known, path)
                    elif id(found) not in self._known:
                        target = variables if objects.is_script_scope(found) else queue
                        target.append((self._register(found, path), found))

    def _objects_in(self, value: Any, path: Path | None, depth: int = 0) -> Iterator[tuple[Path | None, Any]]:
        """The value itself, and what its containers hold. No path leads into a set."""
        if objects.is_scalar(value) or objects.is_closed(value):
            return
        if isinstance(value, torch.Tensor) and not fingerprints.is_dense(value):
            return  # it cannot be filled in place, and what is not known is saved whole
        yield path, value
        is_container = isinstance(value, objects.CONTAINERS)
        if is_container and len(value) <= _LONGEST_SEARCHED_CONTAINER and depth < _DEEPEST_CONTAINER:
            for step, item in _list_steps(value):
                item_path = None if path is None or step is None else (*path, step)
                yield from self._objects_in(item, item_path, depth + 1)

    def _note_container(self, container: Any, owner: _Known, path: Path | None) -> None:
        if path is None or not objects.is_refillable(container) or isinstance(owner.get(), objects.Attributes):
            return
        steps = path[len(owner.path or ()) :]
        _, earlier = self._containers.get(id(container), (None, None))
        if earlier is None or len(steps) < len(earlier):
            self._containers[id(container)] = owner, steps

    def _register(self, value: Any, path: Path | None) -> _Known:
        get: Callable[[], Any] = itertools.repeat(value).__next__
        with log.ignoring(TypeError):  # not everything has weak references
            get = weakref.ref(value)
        return self._known.setdefault(id(value), _Known(path, get))

    def _take_signatures(self, known: _Known) -> None:
        for name, value in objects.read_fields(known.get()).items():
            known.signatures[name] = self._signature(value)
            if objects.is_refillable(value) and not isinstance(known.get(), objects.Attributes):
                known.container_ids[name] = id(value)

    def _signature(self, value: Any, depth: int = 0) -> Any:
        """Something that stays equal for as long as the value holds the same scalars and the same known objects."""
        if objects.is_scalar(value):
            return value if value == value else "nan"
        if objects.is_closed(value):
            return [checksums.of_value(value, self.path_of)]
        if not isinstance(value, objects.CONTAINERS):
            known = self._find(value)
            if known is not None and known.path is None:  # it lies in a set, so it can only be saved with that
                return [known, checksums.of_value(value, self.path_of)]
            return known or object()
        if not value:
            return [0]
        if len(value) > _LONGEST_SEARCHED_CONTAINER or depth >= _DEEPEST_CONTAINER:
            return [len(value), checksums.of_value(value, self.path_of)]
        items = itertools.chain(value, value.values()) if isinstance(value, dict) else value
        return [len(value), *[self._signature(item, depth + 1) for item in items]]

    def _take_fingerprints(self) -> None:
        budget = _SAVED_CONSTANT_BYTES
        for known, fingerprint in self._read_fingerprints():
            known.fingerprint = fingerprint
            size = _count_bytes(known.get())
            if size <= budget // 8:
                known.is_saved_anyway = True
                budget -= size

    def _read_fingerprints(self) -> list[tuple[_Known, object]]:
        """Of the tensors and arrays that have not changed so far. A write through ``.data`` raises no version."""
        found: list[tuple[_Known, object]] = []
        tensors = []
        for known in self._holders:
            value = known.get()
            if value is None or known.has_changed:
                continue
            if fingerprints.is_dense(value):
                tensors.append((known, value))
            elif objects.is_array(value):
                found.append((known, fingerprints.of_array(value)))
            else:
                known.has_changed = True
        storages = [tensor.untyped_storage() for _, tensor in tensors]
        summed = {index for index, each in enumerate(storages) if each.is_cuda or each.nbytes() <= _SUMMED_ON_CPU_BYTES}
        digests = fingerprints.of_storages(storages, summed)
        for (known, tensor), digest in zip(tensors, digests):
            version = None if tensor.is_inference() else upstream.TENSOR_VERSION.of(tensor)
            found.append((known, (digest, version, tensor.requires_grad)))
        return found

    def _find_changed_contents(self) -> list[Content]:
        for known, fingerprint in self._read_fingerprints():
            known.has_changed = fingerprint != known.fingerprint
        contents, self._memory_holders = [], {}
        for known in self._holders:
            value = known.get()
            if value is None or known.path is None:
                continue
            is_rebound = _layout(value) != known.layout
            if isinstance(value, torch.Tensor) and not is_rebound and value.numel():
                self._memory_holders.setdefault(_address(value.untyped_storage()), known.path)
            known.has_changed |= is_rebound
            if not known.has_changed and not known.is_saved_anyway:
                continue
            if isinstance(value, torch.Tensor):
                is_constant = not known.has_changed
                contents.append(Content(known.path, value.detach(), value.requires_grad, is_constant, is_rebound))
            elif objects.is_array(value):
                contents.append(Content(known.path, value, is_constant=not known.has_changed))
            else:
                contents.append(Content(known.path, random_state.read(value)))
        return contents


def describe(path: Path) -> str:
    """A path as a user would write it."""
    steps = [step[0] if isinstance(step, tuple) else step for step in path]
    registries = {registry.name for registry in upstream.MODULE_REGISTRIES}
    return ".".join(str(step) for step in steps if step not in registries)


def _holds_content(value: Any) -> bool:
    return fingerprints.is_dense(value) or objects.is_array(value) or objects.is_generator(value)


def _address(storage: torch.UntypedStorage) -> object:
    return storage.device, storage.data_ptr(), storage.nbytes()


def _layout(value: Any) -> object:
    if not isinstance(value, torch.Tensor):
        return None
    return _address(value.untyped_storage()), value.storage_offset(), value.shape, value.stride(), value.dtype


def _is_always_saved(owner: Any, name: str) -> bool:
    if isinstance(owner, objects.Attributes):
        return owner.always_saved
    if isinstance(owner, torch.Tensor):
        return name == "grad"
    return isinstance(owner, torch.optim.Optimizer) and name == "state"


def _is_folder_of_launch(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike)) and has_time(str(value)) and os.path.isdir(value)


def _list_steps(container: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, dict):
        for position, (key, item) in enumerate(container.items()):
            if isinstance(key, str):
                yield (key,), item
            else:
                yield position, item
                yield None, key
    elif isinstance(container, (set, frozenset)):
        yield from ((None, item) for item in container)
    else:
        yield from enumerate(container)


def _take_step(value: Any, step: Any) -> Any:
    if isinstance(step, str):
        return objects.read_fields(value)[step]
    if isinstance(step, tuple):
        return dict(value)[step[0]]
    return next(itertools.islice(value.values() if isinstance(value, dict) else value, step, None))


def _count_bytes(value: Any) -> int:
    return value.untyped_storage().nbytes() if isinstance(value, torch.Tensor) else value.nbytes
