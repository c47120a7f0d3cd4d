"""Applies a patch to a Protobuf message. Other fields are copied as bytes, in their order, including unknown ones.

Parsing and serializing the message would reorder its fields and map entries, and repack its lists.
"""

from decimal import Decimal
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from streamdq.core.diff import ABSENT
from streamdq.core.formats.base import Unwritable
from streamdq.core.patch import ListPatch, ObjectPatch
from streamdq.core.paths import LIST_WILDCARD
from streamdq.formats.encoding import split_into_groups
from streamdq.formats.protobuf import wire
from streamdq.formats.protobuf.values import DECIMAL_TYPE, build_decimal_members, encode_field, format_map_key, is_map
from streamdq.formats.protobuf.wire import WireField

_WIRE_TYPES = {
    **dict.fromkeys(
        (FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FIXED64, FieldDescriptor.TYPE_SFIXED64), wire.FIXED64
    ),
    **dict.fromkeys(
        (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_FIXED32, FieldDescriptor.TYPE_SFIXED32), wire.FIXED32
    ),
    **dict.fromkeys(
        (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_MESSAGE), wire.LENGTH_DELIMITED
    ),
    FieldDescriptor.TYPE_GROUP: wire.START_GROUP,
}
# A document omits these wrappers around an object or a list.
_WRAPPED_FIELDS = {
    ("google.protobuf.Struct", ObjectPatch): "fields",
    ("google.protobuf.ListValue", ListPatch): "values",
    ("google.protobuf.Value", ObjectPatch): "struct_value",
    ("google.protobuf.Value", ListPatch): "list_value",
}

type _Groups = list[list[WireField]]  # what replaces each occurrence of a field; one group if there is none


def patch_message(descriptor: Any, data: bytes, patch: ObjectPatch | ListPatch) -> bytes:
    fields = wire.split_fields(data)
    if wrapped_name := _WRAPPED_FIELDS.get((descriptor.full_name, type(patch))):
        return wire.join_fields(_patch_field(descriptor.fields_by_name[wrapped_name], fields, patch))
    assert isinstance(patch, ObjectPatch)
    for name, change in patch.items():
        try:
            if (field := descriptor.fields_by_name.get(name)) is None:
                raise Unwritable(f"the schema's {descriptor.full_name} has no such field")
            if field.containing_oneof and change is not None and change is not ABSENT:
                _check_oneof(field, data, patch)
            fields = _patch_field(field, fields, None if change is ABSENT and field.has_presence else change)
        except Unwritable as error:
            raise error.prepend_steps(name) from None
    return wire.join_fields(fields)


def _check_oneof(field: Any, data: bytes, patch: ObjectPatch) -> None:
    active_name = _parse_message(field.containing_type, data).WhichOneof(field.containing_oneof.name)
    if active_name not in (None, field.name) and patch.get(active_name, True) not in (None, ABSENT):
        raise Unwritable(f"that would clear '{active_name}', which is in the same oneof")


def _patch_field(field: Any, fields: list[WireField], change: Any) -> list[WireField]:
    """Return `fields`, with `change` applied to the occurrences of `field`."""
    # An occurrence of another wire type is an unknown field.
    wire_types = _get_wire_type(field), wire.LENGTH_DELIMITED if field.is_repeated else None
    number = field.number
    indices = [index for index, item in enumerate(fields) if item.number == number and item.wire_type in wire_types]
    occurrences = [fields[index] for index in indices]
    if type(change) is ListPatch and field.is_repeated:
        groups = _patch_list(field, occurrences, change)
    elif type(change) is ObjectPatch and is_map(field):
        groups = _patch_map(field, occurrences, change)
    else:
        groups = [*([] for _ in indices[1:]), _patch_single_value(field, occurrences, change)]
    if not indices:
        index = next((index for index, item in enumerate(fields) if item.number > number), len(fields))
        return [*fields[:index], *groups[0], *fields[index:]]
    replacements = dict(zip(indices, groups, strict=True))
    return [new_item for index, item in enumerate(fields) for new_item in replacements.get(index, [item])]


def _patch_single_value(field: Any, occurrences: list[WireField], change: Any) -> list[WireField]:
    if change is ABSENT or (change is None and not field.has_presence):
        raise Unwritable("the schema allows no null for this field")
    if (payload := _patch_payload(field, occurrences, change)) is not None:
        return [wire.build_field(field.number, _get_wire_type(field), payload)]
    return wire.split_fields(encode_field(field, change))


def _patch_payload(field: Any, occurrences: list[WireField], change: Any) -> bytes | None:
    """Patch a nested message. Return None if `change` replaces the value instead."""
    payload = b"".join([occurrence.payload for occurrence in occurrences])  # the occurrences of a message are merged
    message_type = field.message_type
    if message_type and message_type.full_name == DECIMAL_TYPE and type(change) in (int, float, Decimal):
        old_decimal = _parse_message(message_type, payload)
        change = ObjectPatch(build_decimal_members(change, old_decimal.scale, old_decimal.precision))
    return patch_message(message_type, payload, change) if type(change) in (ObjectPatch, ListPatch) else None


def _patch_list(field: Any, occurrences: list[WireField], patch: ListPatch) -> _Groups:
    old_groups = [_unpack_items(field, [occurrence]) for occurrence in occurrences]
    old_items, items = [item for group in old_groups for item in group], []
    if field.enum_type and field.enum_type.is_closed:  # the decoder omits its unknown numbers, which shifts the indices
        message = _parse_message(field.containing_type, wire.join_fields(occurrences))
        if len(getattr(message, field.name)) != len(old_items):
            raise Unwritable(f"it has a number that {field.enum_type.full_name} lacks")
    for index, source_index in enumerate(patch.source_indices):
        item = [] if source_index is None else [old_items[source_index]]
        if index in patch.changes:
            try:
                if (payload := _patch_payload(field, item, patch.changes[index])) is None:
                    item = _unpack_items(field, wire.split_fields(encode_field(field, [patch.changes[index]])))
                else:
                    item = [wire.build_field(field.number, _get_wire_type(field), payload)]
            except Unwritable as error:
                raise error.prepend_steps(LIST_WILDCARD) from None
        items += item
    packed_flags = [occurrence.wire_type != _get_wire_type(field) for occurrence in occurrences] or [field.is_packed]
    return [
        [wire.build_field(field.number, wire.LENGTH_DELIMITED, b"".join([item.payload for item in group]))]
        if is_packed and group
        else group
        for group, is_packed in zip(split_into_groups(items, list(map(len, old_groups))), packed_flags, strict=True)
    ]


def _unpack_items(field: Any, occurrences: list[WireField]) -> list[WireField]:
    items, wire_type = [], _get_wire_type(field)
    for occurrence in occurrences:
        if occurrence.wire_type == wire_type:
            items.append(occurrence)
        else:
            payloads = wire.split_packed_values(occurrence.payload, wire_type)
            items += [wire.build_field(field.number, wire_type, payload) for payload in payloads]
    return items


def _patch_map(field: Any, entries: list[WireField], patch: ObjectPatch) -> _Groups:
    entry_type, groups = field.message_type, [[entry] for entry in entries] or [[]]
    last_indices, new_entries = dict[str, int](), []
    for index, entry in enumerate(entries):
        if (key := format_map_key(_parse_message(entry_type, entry.payload).key)) in patch:
            groups[index], last_indices[key] = [], index
    for key, change in patch.items():
        try:
            if change is ABSENT:
                continue
            if key not in last_indices:
                new_entries += wire.split_fields(encode_field(field, {key: change}))
            else:
                index = last_indices[key]
                members = _patch_field(
                    entry_type.fields_by_name["value"], wire.split_fields(entries[index].payload), change
                )
                groups[index] = [wire.build_field(field.number, wire.LENGTH_DELIMITED, wire.join_fields(members))]
        except Unwritable as error:
            raise error.prepend_steps(key) from None
    groups[-1] += new_entries
    return groups


def _get_wire_type(field: Any) -> int:
    return _WIRE_TYPES.get(field.type, wire.VARINT)


def _parse_message(descriptor: Any, data: bytes) -> Any:
    return GetMessageClass(descriptor).FromString(data)
