"""Mutates valid expressions. Each must load or raise `ConfigError`, and then evaluate on any record.

`python -m tests.core.sql.fuzz COUNT` runs more mutations than the test does.
"""

import json
import random
import re
import sys
import time
import traceback
from collections import Counter

from streamdq.core.errors import ConfigError
from streamdq.core.sql import parse_assignments
from streamdq.core.sql.functions import FUNCTIONS_BY_NAME
from tests.core.helpers import build_batch, build_engine
from tests.core.sql.differential import compile_formula
from tests.core.sql.generator import FIELDS, VALUE_TYPES, generate_expression, generate_record

_FRAGMENTS = [
    *FUNCTIONS_BY_NAME,
    *FIELDS,
    *"()(),,'\"\\$.[];\0\n\ud800²٣",
    *["null", "true", "--", "/*", "*/", "::", "[]", "is", "when", "then", "end", "as", "from", "escape", "interval"],
    *["1e308", "1e-400", "9e999", "9" * 38, "0", "-0.0", "'%'", "'%+'", "'%s'", "'%Y%Z'", "'%3f'", "'%9999Y'", "''"],
    *[
        "$key",
        "$timestamp",
        "decimal(100, 99)",
        "varchar(0)",
        "time",
        "uint8",
        "'9999999 years'",
        "'1 month'",
        r"e'\u'",
    ],
]
_EXTREME_RECORDS = [
    {"a": 10**38 - 1, "b": 1 - 10**38, "n": -(2**63), "x": 1.7e308, "y": 5e-324, "s": "9" * 2000, "p": "1e999999999"},
    {"n": 2**31, "x": -1e19, "s": "+262143-12-31", "p": "\0", "t": "9999-12-31T23:59:59.999999999Z", "u": 1.5},
    {"a": "x", "s": "9223372036854775807", "p": "-9999999999999 00:00:60", "t": "0001-01-01T00:00:00.000000001Z"},
]


def mutate_expression(rng, sql):
    tokens = re.findall(r"'[^']*'|[\w.]+|\S", sql)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 5])):
        index = rng.randrange(len(tokens) + 1)
        replacement = rng.choice([[], [rng.choice(_FRAGMENTS)], [rng.choice(_FRAGMENTS)], tokens[index - 3 : index]])
        tokens[index : index + rng.choice([0, 1, 1, 1])] = replacement
    return re.sub(r"(?<=[<>!~|]) (?=[=>~*|])", "", " ".join(tokens))


def fuzz_expressions(expression_count, seed):
    """Return a traceback for each failure, the number of each outcome, and the longest CPU time with its expression."""
    rng, engine = random.Random(seed), build_engine({"fields": FIELDS})
    records = [generate_record(rng) for _ in range(8)] + [json.dumps(record) for record in _EXTREME_RECORDS]
    table = engine.decode_batch(build_batch([record.encode() for record in records])).table
    failures, counts, slowest = [], Counter(), (0, "")
    for _ in range(expression_count):
        sql = mutate_expression(rng, generate_expression(rng, rng.choice(VALUE_TYPES), rng.randint(1, 3))[0])
        start_seconds = time.process_time()
        try:
            try:
                formulas = [compile_sql(engine.rules.fields)[1] for compile_sql in parse_assignments(f"s = {sql}")]
                formulas.append(compile_formula(sql, engine.rules.fields))
            except ConfigError:
                counts["refused"] += 1
            else:
                counts["evaluated"] += all(len(formula.evaluate_values(table)[0]) == len(table) for formula in formulas)
        except KeyboardInterrupt:
            raise
        except BaseException:  # a Rust panic is not an `Exception`
            failures.append(f"{sql!r}\n{traceback.format_exc(-2)}")
        slowest = max(slowest, (time.process_time() - start_seconds, sql))
    return failures, counts, slowest


if __name__ == "__main__":
    failures, counts, slowest = fuzz_expressions(int(sys.argv[1]), seed=1)
    print(*sorted(failures, key=len)[:20], f"{len(failures)} failures; {dict(counts)}; slowest: {slowest!r}", sep="\n")
    sys.exit(bool(failures))
