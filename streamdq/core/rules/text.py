"""Rules on the format of a string. Polars matches in linear time, so no value can stall the gate."""

from typing import Literal

import polars as pl

from streamdq.core.patterns import check_pattern
from streamdq.core.rules.base import Expression, Scope

_HEX = "[0-9A-Fa-f]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
IPV4_PATTERN = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _build_ipv6_pattern() -> str:
    """Eight groups, of which `::` replaces one or more and an IPv4 address may replace the last two."""
    group = f"{_HEX}{{1,4}}"

    def build_groups_pattern(max_groups: int) -> str:
        return f"(?:{group}(?::{group}){{0,{max_groups - 1}}})?" if max_groups else ""

    alternatives = [f"(?:{group}:){{7}}{group}", f"(?:{group}:){{6}}{IPV4_PATTERN}"]
    for leading_groups in range(8):
        head = ":".join([group] * leading_groups)
        alternatives.append(f"{head}::{build_groups_pattern(7 - leading_groups)}")
        if leading_groups <= 5:
            alternatives.append(f"{head}::(?:{group}:){{0,{5 - leading_groups}}}{IPV4_PATTERN}")
    return f"(?:{'|'.join(alternatives)})"


IPV6_PATTERN = _build_ipv6_pattern()


def _build_email_pattern() -> str:
    """An RFC 5321 mailbox."""
    atom = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
    quoted = r'"(?:[ !#-\[\]-~]|\\[ -~])*"'
    label = "[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
    address_literal = rf"\[(?:{IPV4_PATTERN}|IPv6:{IPV6_PATTERN})\]"
    return rf"(?:{atom}(?:\.{atom})*|{quoted})@(?:{label}(?:\.{label})*|{address_literal})"


def _build_url_pattern() -> str:
    """An RFC 3986 URI that has a host."""

    def build_character_pattern(extra: str = "") -> str:
        return f"(?:[A-Za-z0-9._~!$&'()*+,;={extra}-]|%{_HEX}{{2}})"

    host = rf"(?:\[{IPV6_PATTERN}\]|{build_character_pattern()}+)"
    authority = f"(?:{build_character_pattern(':')}*@)?{host}(?::[0-9]*)?"
    path_character = build_character_pattern(":@/?")
    return f"[A-Za-z][A-Za-z0-9+.-]*://{authority}(?:[/?]{path_character}*)?(?:#{path_character}*)?"


_FORMATS = {
    "uuid": ("a UUID", f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"),
    "email": ("an email address", _build_email_pattern()),
    "ipv4": ("an IPv4 address", IPV4_PATTERN),
    "ipv6": ("an IPv6 address", IPV6_PATTERN),
    "url": ("a URL", _build_url_pattern()),
    "date": ("a date (YYYY-MM-DD)", "[0-9]{4}-[0-9]{2}-[0-9]{2}"),
}


class Pattern(Expression):
    """A regular expression that must match somewhere in the value. Anchor it with ^ and $."""

    setting, types = str, ("string",)

    def __init__(self, setting: str, scope: Scope) -> None:
        super().__init__(setting, scope)
        check_pattern(setting)
        self.passes = self.column.value.str.contains(setting)
        self.problem = f"which does not match {setting}"


class TextFormat(Expression):
    """A well-known format."""

    setting, types = Literal[tuple(_FORMATS)], ("string",)

    def __init__(self, setting: str, scope: Scope) -> None:
        super().__init__(setting, scope)
        self.passes = has_format(self.column.value, setting)
        self.problem = f"not {_FORMATS[setting][0]}"


def has_format(value: pl.Expr, name: str) -> pl.Expr:
    matches = value.str.contains(f"^(?:{_FORMATS[name][1]})$")
    if name == "date":
        return matches & (value.is_null() | value.str.to_date("%Y-%m-%d", strict=False).is_not_null())
    return matches
