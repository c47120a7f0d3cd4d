"""Checks that users write as Python functions."""

from itertools import compress
from pathlib import Path
from typing import Annotated, Any
from weakref import WeakValueDictionary

import numpy as np
from pydantic import BeforeValidator, Field

from streamdq.core.batch import Mask, build_mask
from streamdq.core.formats.base import PlainDocuments
from streamdq.core.masking import RecordMasker, create_message_masker
from streamdq.core.rules.base import Condition, Failures, LoadContext, Scope
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.settings import Settings
from streamdq.core.table import Table
from streamdq.core.units import Duration
from streamdq.infra.checks.child import CheckFunction
from streamdq.infra.checks.evaluation import CheckEvaluator
from streamdq.infra.checks.process import CheckProcess

# By rule file, check file and its content, so that a reload keeps an unchanged file's globals. Entry points share one.
_processes: WeakValueDictionary[tuple[Path | None, Path | None, bytes], CheckProcess] = WeakValueDictionary()


class PythonFunction(Settings):
    function: str
    """file.py:function, or the name of an entry point."""
    timeout: Annotated[Duration, Field(gt=0)] = Field("5s", validate_default=True)
    """A call that takes longer is interrupted. A batch function gets this time for each 1,000 records."""


def _expand_function_shorthand(setting: Any) -> Any:
    return {"function": setting} if isinstance(setting, str) else setting


class PerRecordCheck(Condition):
    """A function, as file.py:function, an entry point's name or {function, timeout}, that takes a record.

    It returns None or True to pass it, and False or a reason to fail it.
    """

    setting = Annotated[
        PythonFunction, BeforeValidator(_expand_function_shorthand, json_schema_input_type=str | PythonFunction)
    ]
    dimension, reads_whole_record = "accuracy", True
    _takes_batch = False

    def __init__(self, setting: PythonFunction, scope: Scope) -> None:
        super().__init__(setting, scope)
        self._sensitive_paths = sensitive_paths = SensitivePaths(scope.sensitive, scope.declared)
        base_directory = scope.surroundings.base_directory
        check = CheckFunction(setting.function, base_directory, self._takes_batch, sensitive_paths.has_value_paths)
        self._evaluator = CheckEvaluator(
            check,
            _load_check(check, scope.surroundings),
            setting.timeout,
            lambda text, records: RecordMasker(sensitive_paths, records).redact_text(text),
        )

    def failures(self, table: Table, row_mask: Mask) -> Failures:
        documents, rows = table.documents, np.flatnonzero(row_mask).tolist()
        records = list(documents) if len(rows) == len(documents) else [documents[row] for row in rows]
        is_plain = isinstance(documents, PlainDocuments)
        json_values = list(compress(table.batch.values, row_mask.tolist())) if is_plain else None
        reasons_by_index = self._evaluator.evaluate_records(records, json_values)
        reasons = {rows[index]: reason for index, reason in reasons_by_index.items()}

        def explain_rows(rows: list[int]) -> list[str]:
            return [
                create_message_masker(self._sensitive_paths, table.batch, row, documents[row]).redact_text(reasons[row])
                for row in rows
            ]

        return Failures(build_mask(list(reasons), len(table)), explain_rows)


class PerBatchCheck(PerRecordCheck):
    """Like `python`, but the function takes a list of records and returns a result for each, in order."""

    _takes_batch = True


def _load_check(check: CheckFunction, context: LoadContext) -> CheckProcess:
    file_name = check.reference.rpartition(":")[0]
    path = context.base_directory / file_name if file_name.endswith(".py") else None
    source = context.read(path) if path else b""
    process = _processes.setdefault((context.rule_file_path, path and path.resolve(), source), CheckProcess())
    process.load_function(check, source)
    return process
