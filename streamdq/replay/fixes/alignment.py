"""Derives a patch from a document and the copy that a function changed.

Each list element is traced to its original, whose bytes it keeps. Those may hold more than the document shows, such as
unknown Protobuf fields, so position alone would give them to the wrong element after a removal or a sort.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from streamdq.core.diff import ABSENT, is_strictly_equal
from streamdq.core.formats.base import Unwritable
from streamdq.core.patch import ListPatch, ObjectPatch

type Copies = Mapping[int, Any]  # the memo of `copy.deepcopy`: the copy of each container, by the original's `id`
type _Matches = dict[int, int]  # the index of the original, by the index in the result


def compute_object_patch(before: dict[str, Any], after: dict[str, Any], copies: Copies) -> ObjectPatch:
    patch = ObjectPatch((name, ABSENT) for name in before if name not in after)
    for name, new_value in after.items():
        if type(name) is not str:
            raise Unwritable("the function returned a key that is not a string")
        if not is_strictly_equal(old_value := before.get(name, ABSENT), new_value):
            patch[name] = _compute_change(old_value, new_value, copies)
    return patch


def _compute_change(before: Any, after: Any, copies: Copies) -> Any:
    if type(before) is dict and isinstance(after, dict) and all(type(name) is str for name in after):
        return compute_object_patch(before, after, copies)
    if type(before) is not list or not isinstance(after, list | tuple):
        return after
    matches = _match_elements(before, list(after), copies)
    patch = ListPatch([matches.get(index) for index in range(len(after))])
    for index, element in enumerate(after):
        original = before[matches[index]] if index in matches else ABSENT
        if not is_strictly_equal(original, element):
            patch.changes[index] = _compute_change(original, element, copies)
    return patch


def _match_elements(before: list[Any], after: list[Any], copies: Copies) -> _Matches:
    """Match by identity, then by equality, then by the members that only one original has, then by position."""
    indices_by_id = {id(copies[id(element)]): index for index, element in enumerate(before) if id(element) in copies}
    matches = {index: indices_by_id[id(element)] for index, element in enumerate(after) if id(element) in indices_by_id}
    if len(matches) == len(after):
        return matches
    inferred = matches | _match_equal_elements(before, after, matches)
    inferred |= _match_similar_objects(before, after, inferred)
    if len(before) != len(after) or len(inferred) == len(after):
        return inferred
    # Probably each object was rebuilt at its index, and a changed member equals another object's by chance.
    matches |= {index: source for index, source in inferred.items() if not isinstance(after[index], dict)}
    return matches | {index: index for index in _find_unused(before, matches.values()) if index not in matches}


def _match_equal_elements(before: list[Any], after: list[Any], matches: _Matches) -> _Matches:
    indices_by_text = defaultdict[str, dict[int, None]](dict)
    for index in _find_unused(before, matches.values()):
        indices_by_text[repr(before[index])][index] = None
    new_matches, moved_indices = {}, []
    for index in _find_unused(after, matches):
        if len(before) == len(after) and index in (candidates := indices_by_text[repr(after[index])]):
            del candidates[index]
            new_matches[index] = index
        else:
            moved_indices.append(index)
    iterators = {text: iter(candidates) for text, candidates in indices_by_text.items()}
    for index in moved_indices:
        if (source_index := next(iterators.get(repr(after[index]), iter(())), None)) is not None:
            new_matches[index] = source_index
    return new_matches


def _match_similar_objects(before: list[Any], after: list[Any], matches: _Matches) -> _Matches:
    indices_by_member = defaultdict[str, list[int]](list)
    for index, element in enumerate(before):
        for member in _list_members(element):
            indices_by_member[member].append(index)
    new_matches, unused_indices = {}, set(_find_unused(before, matches.values()))
    for index in _find_unused(after, matches):
        holders = (indices_by_member[member] for member in _list_members(after[index]))
        votes = Counter(indices[0] for indices in holders if len(indices) == 1 and indices[0] in unused_indices)
        if votes:
            new_matches[index] = index if votes[index] == max(votes.values()) else votes.most_common(1)[0][0]
            unused_indices.remove(new_matches[index])
    return new_matches


def _list_members(element: Any) -> list[str]:
    return list(map(repr, element.items())) if isinstance(element, dict) else []


def _find_unused(elements: list[Any], used_indices: Iterable[int]) -> list[int]:
    return sorted(set(range(len(elements))).difference(used_indices))
