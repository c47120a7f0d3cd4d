"""The base class of formats that change a record by applying a patch to its bytes."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, override

from streamdq.core.batch import Headers
from streamdq.core.diff import ElementSteps
from streamdq.core.formats.base import Document, Format, PathSteps, Unwritable
from streamdq.core.patch import ObjectPatch, add_change, resolve_flat_name
from streamdq.core.paths import LIST_WILDCARD, Path


class PatchingFormat(Format):
    @override
    @abstractmethod
    def apply_patch(self, original: bytes, before: Document, patch: ObjectPatch, headers: Headers | None) -> bytes: ...

    @override
    def _with_value(self, record: bytes, path: Path, value: Any) -> bytes:
        document, patch = self.decoder(None)(record), ObjectPatch()
        if path.flat_name is not None and path.flat_name in document:
            all_steps = resolve_flat_name(document, path)
        else:
            all_steps = list(_expand_wildcards(document, path.steps))
        for steps in all_steps:
            add_change(patch, document, steps, value)
        return self.apply_patch(record, document, patch, None)


def _expand_wildcards(value: Any, steps: PathSteps) -> Iterator[ElementSteps]:
    if not steps:
        yield ()
    elif (step := steps[0]) is LIST_WILDCARD:
        if value is not None and type(value) is not list:
            raise Unwritable("one of its ancestors is not a list")
        for index, element in enumerate(value or ()):
            yield from ((index, *tail) for tail in _expand_wildcards(element, steps[1:]))
    elif value is not None and type(value) is not dict:
        raise Unwritable("one of its ancestors is not an object")
    else:
        yield from ((step, *tail) for tail in _expand_wildcards((value or {}).get(step), steps[1:]))
