"""One rank's changes, as files of a copy. ``overlay`` reads them back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from lit_gpuguard.recovery import object_graph, objects, pickles, remnants
from lit_gpuguard.recovery.object_graph import Field, ObjectGraph, Path
from lit_gpuguard.system import boundary, log

_LARGEST_DATASET_FIELD = 256 << 20
"""More than this is probably a cache. The first step after a resume must show that it is."""


class RankState:
    """Pickles the changes in a graph. A value that cannot be pickled is left out, and remembered in ``unsaved``."""

    def __init__(self, graph: ObjectGraph) -> None:
        self.graph = graph
        self._skipped: set[tuple[Path, str]] = set()
        self._lost: list[Path] = list(graph.script_iterators)
        self._iterators: list[Path] = list(graph.iterators)

    @property
    def unsaved(self) -> list[str]:
        """What may be state, and is in no copy."""
        return [object_graph.describe(path) for path in self._lost]

    @property
    def iterators(self) -> list[str]:
        """What surely is state, and is in no copy."""
        return [object_graph.describe(path) for path in self._iterators]

    def dump(self, extras: dict[str, Any], storages: pickles.Storages) -> dict[str, bytes]:
        """``extras`` is whatever else the framework needs back."""
        changes = self.graph.find_changes()
        for field in self._kept(changes.fields):
            if self._is_of_dataset(field):
                self._skip_if_unfit(field, _LARGEST_DATASET_FIELD)

        rebound = [content for content in changes.contents if content.is_rebound]
        in_place = [content for content in changes.contents if not content.is_rebound]

        def dump_fields() -> bytes:
            kept = changes._replace(fields=list(self._kept(changes.fields)), contents=rebound)
            kept = kept._replace(remnants=list(self._list_remnants(changes.fields)))
            return pickles.dump_state((kept, extras), storages, self.graph)

        contents = pickles.dump_state(in_place, storages, None)
        try:
            return {"contents": contents, "fields": dump_fields()}
        except Exception as error:
            if boundary.is_from_signal_handler(error):
                raise
            log.ignored(error)
        for field in self._kept(changes.fields):
            self._skip_if_unfit(field, float("inf"))
        return {"contents": contents, "fields": dump_fields()}

    def _kept(self, fields: list[Field]) -> Iterator[Field]:
        return (field for field in fields if (field.owner, field.name) not in self._skipped)

    def _is_of_dataset(self, field: Field) -> bool:
        return self._can_be_made_again(field) or isinstance(self.graph.owner_at(field.owner), torch.utils.data.Dataset)

    def _can_be_made_again(self, field: Field) -> bool:
        owner = self.graph.owner_at(field.owner)
        return isinstance(owner, objects.Attributes) and owner.is_optional

    def _list_remnants(self, fields: list[Field]) -> Iterator[tuple[Path, remnants.Steps, Any]]:
        for field in fields:
            if (field.owner, field.name) in self._skipped and not self._is_of_dataset(field):
                for steps, value in remnants.take_apart(field.value, (field.name,), self._can_be_saved):
                    yield field.owner, steps, value

    def _can_be_saved(self, value: Any) -> bool:
        try:
            pickles.try_dumping(value, self.graph)
        except Exception as error:
            if boundary.is_from_signal_handler(error):
                raise
            log.ignored(error)
            return False
        return True

    def _skip_if_unfit(self, field: Field, most_bytes: float) -> None:
        path = (*field.owner, field.name)
        lost = self._iterators if isinstance(field.value, Iterator) else self._lost
        try:
            pickles.try_dumping(field.value, self.graph, most_bytes)
            return
        except pickles.ResourceError as error:
            log.ignored(error)
        except Exception as error:
            log.ignored(error)
            if not self._can_be_made_again(field):
                lost.append(path)
        log.debug("no copy has %s", object_graph.describe(path))
        self._skipped.add((field.owner, field.name))
