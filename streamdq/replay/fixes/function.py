"""Repairs records with a user's Python function."""

from copy import deepcopy
from dataclasses import replace
from decimal import localcontext
from typing import Any, override

from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.errors import Unavailable
from streamdq.core.formats.base import Document, Unwritable
from streamdq.core.patch import ObjectPatch
from streamdq.core.patch_writer import PatchWriter
from streamdq.infra import plugins
from streamdq.replay.fixes.alignment import compute_object_patch
from streamdq.replay.fixes.base import Fix
from streamdq.replay.fixes.numbers import unwrap_decimals, wrap_decimals

_DECIMAL_DIGITS = 100  # with Python's default of 28, even `abs` would round a 38-digit decimal


class FunctionFix(Fix):
    """The function takes a dict, or the bytes of an undecodable record, and returns a dict or bytes."""

    def __init__(self, reference: str, engine: Engine) -> None:
        self._function = plugins.load_function("fix", reference)
        self._writer = PatchWriter(engine.format, engine.rules)

    @override
    def apply_to_batch(self, batch: Batch) -> tuple[Batch, dict[int, str]]:
        decoded_documents, decode_errors = self._writer.decode_batch(batch)
        documents = [None if row in decode_errors else document for row, document in enumerate(decoded_documents)]
        values, patches, errors_by_row = list(batch.values), dict[int, ObjectPatch](), dict[int, str]()
        with localcontext(prec=_DECIMAL_DIGITS):
            for row, value in enumerate(batch.values):
                try:
                    change = None if value is None else self._compute_change(value, documents[row])
                except Unwritable as error:
                    errors_by_row[row] = str(error)
                except RecursionError:
                    errors_by_row[row] = "the record is nested too deeply to be fixed"
                else:
                    if isinstance(change, bytes):
                        values[row] = change
                    elif change is not None and (change or documents[row] is None):
                        patches[row] = change
        batch, write_errors = self._writer.write_patches(replace(batch, values=values), documents, patches)
        return batch, errors_by_row | write_errors

    def _compute_change(self, value: bytes, document: Document | None) -> bytes | ObjectPatch:
        copies: dict[int, Any] = {}
        argument = value if document is None else deepcopy(document, copies)
        has_decimals = wrap_decimals(argument)
        try:
            result = self._function(argument)
        except Unavailable:
            raise
        except (Exception, SystemExit) as error:  # the message is dropped, since it may quote the record
            raise Unwritable(f"the function raised {type(error).__name__}") from None
        after = argument if result is None else result
        if isinstance(after, bytes):
            return bytes(after)
        if not isinstance(after, dict):
            raise Unwritable(f"the function returned {type(after).__name__}, not a dict or bytes")
        if has_decimals:
            unwrap_decimals(after)
        return compute_object_patch(document or {}, after, copies)
