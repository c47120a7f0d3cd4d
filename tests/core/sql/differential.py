"""Compares random expressions with PostgreSQL. `make differential` runs 100,000."""

import argparse
import random
import sys
from collections import Counter
from contextlib import suppress
from decimal import Decimal

import numpy as np
import psycopg

from streamdq.core.errors import ConfigError
from streamdq.core.sql import Formula, SqlPredicate
from streamdq.core.sql.compiler import Compiler
from streamdq.core.sql.parser import parse_expression
from tests.core.helpers import build_batch, build_engine
from tests.core.sql.generator import FIELDS, POSTGRESQL_SETUP, VALUE_TYPES, generate_expression, generate_record
from tests.services.postgresql import run_postgresql

RECORD_COUNT, EXPRESSIONS_PER_TABLE = 10, 50
ERROR = "(error)"
LIMIT = "(limit)"  # PostgreSQL raises for an underflow or a year before 4713 BC, where streamdq has a value
_EVALUATE_FUNCTION = f"""
create function evaluate(expression text) returns text[] language plpgsql as $$
declare results text[]; result text;
begin
    begin
        execute format('select array_agg((%s)::text order by id) from records', expression) into results;
        return results;
    exception when data_exception or raise_exception then null;
    end;
    for row_id in 0..{RECORD_COUNT - 1} loop
        begin
            execute format('select (%s)::text from records where id = $1', expression) into result using row_id;
        exception when data_exception or raise_exception then
            result := case when sqlerrm ~ 'underflow|(timestamp|date) out of range' then '{LIMIT}' else '{ERROR}' end;
        end;
        results := array_append(results, result);
    end loop;
    return results;
end $$
"""
_INSERT_RECORD = """
insert into records select %(id)s, f, g, n, a, b, c, d, x, y, s, p, t, 'epoch'::timestamp + (u || 'ms')::interval, l
from json_to_record(%(document)s::json) as document(f boolean, g boolean, n numeric, a numeric, b numeric, c numeric,
    d numeric, x float8, y float8, s text, p text, t timestamp, u text, l jsonb)
"""
_CHAIN_OPERATORS = [*"+-*%&|<=", "||", "and", "or", "is distinct from", "is null or", "between 1 and", "in (2) and"]
_PARSERS = {"boolean": lambda text: text == "true", "number": float, "text": str}


def compare_expressions(url, expression_count, seed):
    """Return a description of each disagreement, and the number of results of each kind."""
    rng, engine = random.Random(seed), build_engine({"fields": FIELDS})
    disagreements, counts = [], Counter()
    with psycopg.connect(url, autocommit=True) as database:
        database.execute(POSTGRESQL_SETUP + _EVALUATE_FUNCTION)
        while counts["expressions"] < expression_count:
            documents = [generate_record(rng) for _ in range(RECORD_COUNT)]
            database.execute("truncate records")
            rows = [{"id": row, "document": document} for row, document in enumerate(documents)]
            database.cursor().executemany(_INSERT_RECORD, rows)
            values = [document.encode() for document in documents]
            table = engine.decode_batch(build_batch(values)).table
            single_tables = [engine.decode_batch(build_batch([value])).table for value in values]
            for _ in range(min(EXPRESSIONS_PER_TABLE, expression_count - counts["expressions"])):
                type_name = "boolean" if rng.random() < 0.4 else rng.choice(VALUE_TYPES)
                sql, reference_sql = _generate_comparable_expression(rng, type_name)
                if (evaluate := _compile_expression(sql, type_name, engine.rules.fields)) is None:
                    counts["refused literals"] += 1
                    continue
                counts["expressions"] += 1
                [texts] = database.execute("select evaluate(%s)", [reference_sql]).fetchone()
                single_row = rng.randrange(RECORD_COUNT)
                for row, actual in [*enumerate(evaluate(table)), (single_row, *evaluate(single_tables[single_row]))]:
                    text = texts[row]
                    counts[kind := {None: "null", ERROR: "error", LIMIT: "limit"}.get(text, "value")] += 1
                    expected = _PARSERS.get(type_name, Decimal)(text) if kind == "value" else text
                    if actual != expected and kind != "limit":
                        disagreements.append(f"{sql}\n  gives {actual!r}, not {expected!r}, for {documents[row]}")
                        break
    return disagreements, counts


def compare_operator_chains(url, rng, chain_count):
    """Return the chains without parentheses that have different values, and how many both parsers accept."""
    engine, disagreements, compared_count = build_engine({"fields": FIELDS}), [], 0
    table = engine.decode_batch(build_batch([{}])).table
    with psycopg.connect(url, autocommit=True) as database:
        for _ in range(chain_count):
            operands = [rng.choice(["1", "2", "7", "5", "- 3", "true", "false", "not false", "'1'"]) for _ in range(4)]
            operators = ["", *rng.choices(_CHAIN_OPERATORS, k=rng.randint(2, 3))]
            sql = " ".join(f"{operator} {operand}" for operator, operand in zip(operators, operands, strict=False))
            with suppress(ConfigError, psycopg.ProgrammingError, psycopg.DataError):
                [actual], _ = compile_formula(sql, engine.rules.fields).evaluate_values(table)
                [expected] = database.execute(f"select {sql}").fetchone()
                compared_count += 1
                disagreements += [sql] if actual != expected else []
    return disagreements, compared_count


def compile_formula(sql, columns):
    """Compile `sql` as a rule would, but with a result of any type."""
    return Formula(*parse_expression(sql), Compiler(columns, is_exact=False))


def _generate_comparable_expression(rng, type_name):
    sql_pair = generate_expression(rng, type_name, rng.randint(1, 4))
    is_time = type_name in ("timestamp", "date", "time", "interval")
    return [f"extract(epoch from {sql})" if is_time else sql for sql in sql_pair]


def _compile_expression(sql, type_name, columns):
    """Return a function from a table to its results, or None if `sql` casts a literal that is not of that type."""
    try:
        formula = compile_formula(sql, columns)
    except ConfigError as error:
        if "' is not " in str(error):
            return None
        raise AssertionError(f"{sql} does not load: {error}") from None

    def evaluate_values(table):
        values, error_mask = formula.evaluate_values(table)
        return [ERROR if has_error else value for value, has_error in zip(values, error_mask, strict=True)]

    def evaluate_verdicts(table):
        masks = predicate.evaluate_masks(table, np.ones(len(table), bool))
        return [
            ERROR if error else True if true else False if false else None
            for true, false, error in zip(*masks, strict=True)
        ]

    predicate = SqlPredicate(sql, columns) if type_name == "boolean" and formula.columns else None
    return evaluate_verdicts if predicate else evaluate_values


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with run_postgresql() as url:
        disagreements, counts = compare_expressions(url, arguments.count, arguments.seed)
    print(*sorted(disagreements, key=len)[:40], f"{len(disagreements)} disagreements; {dict(counts)}", sep="\n")
    sys.exit(bool(disagreements))


if __name__ == "__main__":
    main()
