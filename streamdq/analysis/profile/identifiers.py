"""Detects secrets and personal identifiers by their form, and removes them from a profile."""

import ipaddress
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

import polars as pl

from streamdq.analysis.profile.model import FieldProfile, Profile
from streamdq.analysis.profile.name_heuristics import is_secret_name, is_temporal_name
from streamdq.core.paths import Path

_MIN_IDENTIFIER_RATIO = 0.1  # with fewer, only those values are omitted
_MIN_CHECKSUM_RATIO = 0.5  # one in ten arbitrary ids of a card number's length has a valid check digit
_MIN_CARD_NUMBER = 10**12
_API_KEY_PREFIXES = "[sr]k_live_|[sr]k_test_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"


def _build_word_pattern(pattern: str) -> str:
    """Match `pattern`, as group 1, outside any longer word or number. Polars' engine has no lookaround."""
    return rf"(?:^|[^A-Za-z0-9.-])({pattern})(?:$|[^A-Za-z0-9.-]|[.-](?:$|[^A-Za-z0-9]))"


def _has_card_checksum(text: str) -> bool:
    digits = [int(character) for character in reversed(text) if character.isdigit()]
    luhn_sum = sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
    return luhn_sum % 10 == 0


def _has_iban_checksum(text: str) -> bool:
    characters = text.replace(" ", "")
    return int("".join(str(int(character, 36)) for character in characters[4:] + characters[:4])) % 97 == 1


def _is_ipv6_address(text: str) -> bool:
    try:
        return int(ipaddress.IPv6Address(text)) > 1 and any(map(str.isdigit, text))
    except ValueError:
        return False


def _is_random_text(text: str) -> bool:
    """Random base64 changes between upper case, lower case and digits far more often than words do."""
    classes = [(character.isupper(), character.isdigit()) for character in text if character.isalnum()]
    return len(set(classes)) == 3 and sum(left != right for left, right in pairwise(classes)) > 0.45 * len(classes)


def _is_secret_parameter(name: str) -> bool:
    return name.lower() in ("key", "sig", "signature") or is_secret_name(Path((name,)))


_CARD_PATTERN = _build_word_pattern(
    r"[2-6][0-9]{3}(?:[ -]?[0-9]{4}){3}|3[0-9]{3}[ -]?[0-9]{6}[ -]?[0-9]{4,5}|[46][0-9]{18}|4[0-9]{12}"
)
# In a user agent, as in `Chrome/120.0.0.0` or `rv:1.8.1.16`, four numbers are a version.
_IPV4_PATTERN = rf"(?:^|//|[^A-Za-z0-9./])((?:rv:)?{_OCTET}(?:\.{_OCTET}){{3}})(?:$|[^0-9.]|\.(?:$|[^0-9]))"
_TOKEN_PATTERN = r"([A-Za-z0-9+/_-]{32,})"
# Each pattern has one group, and a test of that group's text.
_FORMS: dict[str, Callable[[str], bool]] = {
    r"([^\s@/]@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*\.[A-Za-z]{2,})": lambda text: not re.search(r"@\dx\.", text),  # email
    r"(://[^\s/:@]*:[^\s/@]+@)": bool,  # a password in a URL
    r"(eyJ[A-Za-z0-9_-]{10,}|-----BEGIN [A-Z ]*PRIVATE KEY)": bool,  # a JWT or a private key
    r"(?:^|\s)((?:Bearer|Basic) [A-Za-z0-9._~+/=-]*[0-9=][A-Za-z0-9._~+/=-]*)": lambda text: len(text) >= 18,
    rf"(?:^|[^A-Za-z0-9])((?:{_API_KEY_PREFIXES})[A-Za-z0-9_-]{{12,}})": bool,
    r"\$(?:2[aby]|argon2[a-z]*|[156])(\$\S{16,})": bool,  # a password hash
    r"""([A-Za-z][A-Za-z0-9_-]{1,40})(?:=|\\?["'] ?: ?\\?["']?)[^\s&,]""": _is_secret_parameter,  # a query, or JSON
    _TOKEN_PATTERN: _is_random_text,
    _CARD_PATTERN: _has_card_checksum,
    _build_word_pattern(r"[A-Z]{2}[0-9]{2}(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?"): _has_iban_checksum,
    # National ids: the United States, Brazil, the United Kingdom and China.
    _build_word_pattern(r"[0-9]{3}-[0-9]{2}-[0-9]{4}|[0-9]{3}\.[0-9]{3}\.[0-9]{3}-[0-9]{2}"): bool,
    _build_word_pattern(r"[A-Z]{2}(?: ?[0-9]{2}){3} ?[A-D]"): bool,
    _build_word_pattern(r"[1-8][0-9]{5}(?:19|20)[0-9]{2}(?:0[1-9]|1[0-2])[0-3][0-9]{4}X"): bool,
    # Phone numbers: international, and North American.
    _build_word_pattern(r"\+[1-9](?:[ ()-]{0,2}[0-9]){7,14}"): bool,
    _build_word_pattern(r"(?:1-)?(?:\([2-9][0-9]{2}\) ?|[2-9][0-9]{2}[.-])[0-9]{3}[.-][0-9]{4}"): bool,
    _IPV4_PATTERN: lambda text: not text.startswith("rv:"),
    _build_word_pattern(r"[0-9A-Fa-f]{0,4}(?::[0-9A-Fa-f]{0,4}){2,7}"): _is_ipv6_address,
    _build_word_pattern(r"[0-9A-Fa-f]{2}(?:[:-][0-9A-Fa-f]{2}){5}"): lambda text: len(set(text[2::3])) == 1,  # MAC
}
_ANY_FORM_PATTERN = "|".join([*_FORMS, "%[0-9A-F]{2}"])


def find_identifiers(values: Collection[Any], path: Path) -> set[Any]:
    """Return the `values` of the field at `path` that look like, or contain, a secret or a personal identifier."""
    candidates = {value for value in values if type(value) is str or (type(value) is int and value > _MIN_CARD_NUMBER)}
    if not candidates:
        return set()
    texts = pl.Series([str(value).encode(errors="replace") for value in candidates]).cast(pl.String)
    flags = texts.str.contains(_ANY_FORM_PATTERN)
    suspects = {value: unquote(str(value)) for value, flag in zip(candidates, flags, strict=True) if flag}
    is_id_field = path.text.lower().endswith(("id", "ids[]"))
    # Ids are often random text, and versions often have four numbers.
    ignored_patterns = [_TOKEN_PATTERN] * is_id_field + [_IPV4_PATTERN] * is_temporal_name(path)
    identifiers: set[Any] = set()
    for pattern, is_valid in _FORMS.items() if suspects else ():
        if pattern not in ignored_patterns:
            find_all = re.compile(pattern).findall
            matches_by_value = {value: matches for value, text in suspects.items() if (matches := find_all(text))}
            valid_values = {value for value, matches in matches_by_value.items() if any(map(is_valid, matches))}
            if pattern != _CARD_PATTERN or len(valid_values) >= _MIN_CHECKSUM_RATIO * len(matches_by_value):
                identifiers |= valid_values
    return identifiers


def is_identifier_field(field: FieldProfile, identifiers: Collection[Any]) -> bool:
    """Whether the name of `field`, or the share of its values that are among `identifiers`, marks it as sensitive."""
    is_flag = field.exact and bool(field.top) and all(value in (0, 1) for value, _ in field.top)
    if is_secret_name(field.path) and not is_flag:
        return True
    identifier_count = sum(value in identifiers for value in field.sample)
    return identifier_count >= max(1, _MIN_IDENTIFIER_RATIO * len(field.sample))


def find_field_identifiers(field: FieldProfile) -> set[Any]:
    """Search the values of `field` that an output can quote."""
    if field.type == "timestamp" and not field.type_mismatch_count:
        return set()
    bounds = (field.numbers.min, field.numbers.max) if field.numbers else ()
    return find_identifiers([*field.sample, *(value for value, _ in field.top), *bounds], field.path)


def hide_identifiers(profile: Profile) -> Profile:
    def hide_field_identifiers(field: FieldProfile) -> FieldProfile:
        if field.sensitive or not field.distinct:
            return field
        if is_identifier_field(field, identifiers := find_field_identifiers(field)):
            return field.hide_values()
        return field.remove_values(identifiers.__contains__)

    fields, envelope = (
        {name: hide_field_identifiers(field) for name, field in fields_by_name.items()}
        for fields_by_name in (profile.fields, profile.envelope)
    )
    return replace(profile, fields=fields, envelope=envelope)
