import pytest

from streamdq.core.urls import redact_url


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sql:postgresql://me:a/b?c@db:5432/shop?sslpassword=d", "sql:postgresql://db:5432/shop"),
        ("sql:postgresql://me@db/shop?password=a@b", "sql:postgresql://"),
        ("sql:mssql+pyodbc:///?odbc_connect=PWD=a@b", "sql:mssql+pyodbc:///"),
        ("sql:sqlite:////home/me@work/shop.db", "sql:sqlite:////home/me@work/shop.db"),
        ("me@work/sales-?.csv", "me@work/sales-?.csv"),
    ],
)
def test_a_url_is_shown_without_credentials_or_query(source, expected):
    assert redact_url(source) == expected
