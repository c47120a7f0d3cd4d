"""Compiles SQL that is outside every case, such as a filter or a fix, and may read the fields of any case."""

from collections.abc import Callable, Mapping, Sequence

from streamdq.core.errors import ConfigError
from streamdq.core.paths import Path
from streamdq.core.sql.fields import MixedTypeError
from streamdq.core.table import Column
from streamdq.core.variants import Case


def compile_by_case[T](
    fields: Mapping[Path, Column], cases: Sequence[Case], compile_sql: Callable[[Mapping[Path, Column]], T]
) -> dict[Case | None, T]:
    """Return one result for all records, under None, unless the SQL names a field whose type depends on the case.

    Such SQL is compiled with the types of each case, and applies only to the cases in which it is valid.
    """
    try:
        return {None: compile_sql(fields)}
    except MixedTypeError as mixed_type_error:
        results: dict[Case | None, T] = {}
        errors: list[ConfigError] = []
        for case in cases:
            try:
                results[case] = compile_sql({**fields, **case.fields})
            except MixedTypeError:
                continue
            except ConfigError as error:
                errors.append(ConfigError(f"in the case {case.name}: {error}"))
        if not results:
            raise (errors[0] if errors else mixed_type_error) from None
        return results
