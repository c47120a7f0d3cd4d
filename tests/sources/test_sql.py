import json
import sqlite3
from contextlib import closing

import pytest

from streamdq.core.errors import StreamdqError, Unavailable
from tests.monitoring.scheduled.support import RULES, run_cli, trigger_dry_run
from tests.services.server import HOST, find_free_ports


@pytest.fixture
def database_directory(tmp_path):
    (tmp_path / "rules.yaml").write_text(RULES)
    rows = [(-1 if index % 1000 == 0 else 2, "a", f"2026-01-0{1 + index % 2} 12:00:00") for index in range(5000)]
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
        database.execute("CREATE TABLE sales (price, shop, at)")
        database.executemany("INSERT INTO sales VALUES (?, ?, ?)", rows)
    return tmp_path


def run_check(database_directory, query, url=None):
    url = url or f"sqlite:///{database_directory}/shop.db"
    return json.loads(run_cli(f"check {database_directory}/rules.yaml 'sql:{url}' --query '{query}' --json")[1])


def test_every_row_is_evaluated(database_directory):
    report = run_check(database_directory, "SELECT * FROM sales")
    assert (report["records"], report["quarantined"], report["rules"]["price.min"]["failed"]) == (5000, 5, 5)


def test_a_query_without_rows_fails(database_directory):
    report = run_check(database_directory, "SELECT * FROM sales WHERE 0")
    assert (report["records"], report["passed"]) == (0, False)


def test_a_scheduled_query_is_given_its_period(database_directory):
    query = "SELECT * FROM sales WHERE at >= :since AND at < :until"
    settings = {"source": "sql:sqlite:///shop.db", "query": query, "last": "1d", "rules": "rules.yaml"}
    report = trigger_dry_run(database_directory, "--at 2026-01-03T00:00Z", **settings)
    assert (report["result"], report["records"]) == ("passed", 2500)
    assert list(trigger_dry_run(database_directory, "--at 2026-01-04T00:00Z", **settings)["problems"]) == ["c.arrived"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("DROP TABLE sales", "readonly database"),
        ("DELETE FROM sales RETURNING *", "readonly database"),
        ("SELECT * FROM sale", "the query failed: no such table: sale"),
        ("SELECT price AS prise, shop, at FROM sales", "no column matches the field 'price'"),
        ("SELECT *, price FROM sales", "two columns named 'price'"),
        ("SELECT * FROM sales WHERE at > :since", "needs --since"),
        ("SELECT * FROM sales WHERE at > :then", "but not :then"),
    ],
)
def test_an_invalid_query_is_rejected_and_changes_nothing(database_directory, query, message):
    with pytest.raises(StreamdqError, match=message):
        run_check(database_directory, query)
    assert run_check(database_directory, "SELECT * FROM sales")["records"] == 5000


def test_a_missing_database_is_not_created(database_directory):
    with pytest.raises(StreamdqError, match="unable to open"):
        run_check(database_directory, "SELECT 1", f"sqlite:///{database_directory}/other.db")
    assert not (database_directory / "other.db").exists()


def test_errors_quote_no_password_and_no_sensitive_value(database_directory):
    [port] = find_free_ports(1)
    unreachable_url = f"postgresql://me:hunter2@{HOST}:{port}/shop"
    for url, error_type in ((unreachable_url, Unavailable), ("me:hunter2@db", StreamdqError)):
        with pytest.raises(error_type) as exc_info:
            run_check(database_directory, "SELECT 1", url)
        assert "hunter2" not in str(exc_info.value)
    (database_directory / "rules.yaml").write_text("fields: {shop: {sensitive: true}}")
    with pytest.raises(StreamdqError, match=r"^the query failed: OperationalError$"):
        run_check(database_directory, 'SELECT json_extract("{}", shop) AS shop FROM sales')


@pytest.mark.parametrize("command", ["profile {0}", "compare {0} {0}"])
def test_a_failed_query_quotes_no_sensitive_value_where_rules_only_mask(database_directory, command):
    (database_directory / "rules.yaml").write_text("fields: {shop: {sensitive: true}}")
    query = """--query 'SELECT json_extract("{}", shop) AS shop FROM sales'"""
    source = f"sql:sqlite:///{database_directory}/shop.db"
    with pytest.raises(StreamdqError, match=r"^the query failed: OperationalError$"):
        run_cli(f"{command.format(source)} {query} --rules {database_directory}/rules.yaml")


@pytest.mark.parametrize("command", ["profile {0}", "profile {0} --json", "suggest {0}", "compare {0} {0}"])
def test_reports_name_a_database_without_its_secrets(database_directory, command):
    source = f"sql:sqlite:///{database_directory}/shop.db?key=hunter2"
    output = run_cli(f"{command.format(source)} --query 'SELECT 1 AS a'")[1]
    assert "sql:sqlite:" in output and "hunter2" not in output


@pytest.mark.parametrize(
    ("source", "message"),
    [("sql:postgresql://me:a@hunter2@{address}/shop", "%40"), ("postgresql://me:hunter2@{address}/shop", "sql:URL")],
)
def test_a_malformed_url_is_rejected_without_its_password(database_directory, source, message):
    [port] = find_free_ports(1)
    source = source.format(address=f"{HOST}:{port}")
    with pytest.raises(StreamdqError, match=message) as exc_info:
        run_cli(f"check {database_directory}/rules.yaml {source} --query 'SELECT 1'")
    assert "hunter2" not in str(exc_info.value)
