"""Repairs records before they are re-evaluated, with SQL assignments or a Python function."""

import re

from streamdq.core.engine import Engine
from streamdq.core.errors import ConfigError
from streamdq.replay.fixes.base import Fix
from streamdq.replay.fixes.function import FunctionFix
from streamdq.replay.fixes.sql import SqlFix


def compile_fix(text: str, engine: Engine, *, sql_only: bool = False) -> Fix:
    try:
        is_function = re.fullmatch(r"[^=]+\.py(:\w*)?|.+\.py:\w+", text.strip())
        if is_function and sql_only:
            raise ConfigError("only SQL is accepted here; run a Python function with 'streamdq replay --fix'")
        return FunctionFix(text.strip(), engine) if is_function else SqlFix(text, engine)
    except ConfigError as error:
        raise ConfigError(f"fix: {error}") from None
