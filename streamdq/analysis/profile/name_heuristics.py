"""Heuristics that classify a field by its name."""

import re
from collections.abc import Iterable

from streamdq.core.paths import LIST_WILDCARD, Path

_ID_WORDS = {"id", "uuid", "guid", "uid", "key"}
_CODE_WORDS = {"id", "code", "type", "kind", "status", "state", "category", "class", "mode", "method", "reason"}
_CODE_WORDS |= {"currency"}
_LABEL_WORDS = {"name", "title", "description", "message", "domain", "host", "hostname", "url", "uri", "page", "path"}
_RECORD_TYPE_WORDS = {"type", "kind", "event", "action", "op", "operation"}
_RECORD_WORDS = {"event", "record", "message", "msg", "detail"}
_SEQUENCE_WORDS = {"ids", "hash", "number", "no", "offset", "seq", "sequence", "index", "counter", "version"}
_TEMPORAL_WORDS = {"year", "quarter", "month", "week", "weekday", "day", "date", "hour", "version", "build", "release"}
_AMOUNT_WORDS = {"price", "amount", "cost", "total", "revenue", "spend", "value"}
_UNSIGNED_WORDS = {"price", "floor", "count", "quantity", "qty", "age", "duration", "distance", "size", "length"}
_YEAR_BOUNDS = (1800, 2100)
_DOMAIN_BOUNDS = {
    **dict.fromkeys(("lat", "latitude"), (-90, 90)),
    **dict.fromkeys(("lon", "lng", "longitude"), (-180, 180)),
    **dict.fromkeys(("dayofweek", "weekday"), (0, 7)),
    **dict.fromkeys(("day", "dayofmonth"), (0, 31)),
    **dict.fromkeys(("year", "yob"), _YEAR_BOUNDS),
    **{"quarter": (0, 4), "month": (0, 12), "week": (0, 53), "hour": (0, 24)},
}
_TIMESTAMP_WORDS = {"time", "timestamp", "ts", "at", "date", "datetime", "dt", "epoch"}
_TIMESTAMP_WORDS |= {"created", "updated", "modified"}
_TIMESTAMP_NAME_PATTERN = re.compile(
    r"(?i:time|date|stamp|epoch|created|updated|modified|expire|(?:\b|_)(?:ts|at)(?:\b|_))|[a-z]At\b"
)
_EVENT_TIME_WORDS = {"event", "occurred", "happened"}
_START_TIME_WORDS = {"created", "creation", "start", "started", "sent"}
_PROCESSING_TIME_WORDS = {"ingested", "received", "processed", "loaded"}
_SECONDARY_TIME_WORDS = _PROCESSING_TIME_WORDS | {"updated", "modified", "end", "ended", "last", "deleted"}
_EXPIRY_WORDS = {"expires", "expiry", "expiration", "due", "until", "valid"}
_NON_EVENT_TIME_WORDS = _EXPIRY_WORDS | {"birth", "birthday", "dob", "born", "signup"}
# Each is one word of a name, or two adjacent words.
_SECRET_TERMS = frozenset(
    """
    password passwd pwd passphrase passcode secret token jwt apikey accesskey privatekey secretkey signingkey
    encryptionkey sessionkey authorization credential cookie otp pin pincode securitycode
    iban cvv cvc pan cardnumber creditcard accountnumber routingnumber
    ssn socialsecurity nino cpf aadhaar passport nationalid taxid taxnumber driverslicense driverlicense
    email phone telephone tel fax msisdn mobilenumber imei imsi ip ipv4 ipv6 ipaddr forwardedfor macaddress
    ifa idfa gaid dob birthday birthdate ofbirth surname firstname lastname fullname givenname familyname maidenname
    username customername street streetaddress addressline homeaddress billingaddress shippingaddress
    """.split()  # noqa: SIM905 - one word per line would hide the grouping
)
_GENERIC_SUFFIXES = {"address", "addr", "number", "num", "no", "hash", "key", "value", "header", "digest"}
# Every member of an object with such a name is a secret, unless the member's own name denotes a category.
_SECRET_OBJECT_TERMS = {"password", "secret", "credential", "cookie", "email", "phone", "passport"}


def split_field_name(path: Path) -> list[str]:
    """The lowercase words of the last name in `path`: `orders[].shippedAt` gives ["shipped", "at"]."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+", _get_leaf_name(path))]


def _get_leaf_name(path: Path) -> str:
    return next((step for step in reversed(path.steps) if step is not LIST_WILDCARD), "")


def is_timestamp_name(path: Path) -> bool:
    return bool(_TIMESTAMP_NAME_PATTERN.search(_get_leaf_name(path)))


def is_id_name(path: Path) -> bool:
    return bool(_ID_WORDS.intersection(split_field_name(path)[-1:]))


def is_code_name(path: Path) -> bool:
    """Whether a number with this name denotes a category."""
    return bool(_CODE_WORDS.intersection(split_field_name(path)[-1:]))


def is_sequence_name(path: Path) -> bool:
    """Whether a number with this name may grow without bound."""
    return is_id_name(path) or bool(_SEQUENCE_WORDS.intersection(split_field_name(path)[-1:]))


def is_temporal_name(path: Path) -> bool:
    """Whether the values change over time, so that new ones are certain to appear after a sample."""
    return bool(_TEMPORAL_WORDS.intersection(split_field_name(path)))


def is_amount_name(path: Path) -> bool:
    return bool(_AMOUNT_WORDS.intersection(split_field_name(path)))


def is_unsigned_name(path: Path) -> bool:
    """Whether a negative number with this name is an error. A total or an amount, in contrast, can be a refund."""
    last_word = "".join(split_field_name(path)[-1:])
    return last_word in _UNSIGNED_WORDS or last_word.endswith(("price", "floor"))


def is_label_name(path: Path) -> bool:
    """Whether text with this name is free-form, so that a sample has only some of its values."""
    return bool(_LABEL_WORDS.intersection(split_field_name(path)[-1:])) and not is_record_type_name(path)


def is_record_type_name(path: Path) -> bool:
    """Whether the name denotes the type of a whole record: `type`, `op` or `eventName`, but not `device_type`."""
    *qualifiers, last_word = split_field_name(path) or [""]
    is_type = last_word in _RECORD_TYPE_WORDS or (last_word == "name" and qualifiers == ["event"])
    return is_type and _RECORD_WORDS.issuperset(qualifiers)


def is_discriminator_name(path: Path) -> bool:
    """Whether a field with this name may determine which other fields its record has."""
    return is_record_type_name(path) or bool(_RECORD_TYPE_WORDS.intersection(split_field_name(path)[-1:]))


def rank_discriminator(path: Path) -> tuple[bool, int]:
    return not is_record_type_name(path), len(path.steps)


def get_domain_bounds(path: Path) -> tuple[int, int] | None:
    """The range of a coordinate or date part. `birth_year` is one, but `visits_this_month` is not."""
    name_words = split_field_name(path)
    last_word_bounds = _DOMAIN_BOUNDS.get("".join(name_words[-1:]))
    can_be_qualified = last_word_bounds == _YEAR_BOUNDS or not is_temporal_name(path)
    return _DOMAIN_BOUNDS.get("".join(name_words), last_word_bounds if can_be_qualified else None)


def is_secret_name(path: Path) -> bool:
    """Whether the name suggests a secret or personal data: `email`, `phone_2`, `card.number`, but not `email_type`."""
    names = [Path((step,)) for step in path.steps if step is not LIST_WILDCARD]
    *ancestors, words = [[_to_singular(word) for word in split_field_name(name)] for name in names] or [[]]
    words = [word if word in _SECRET_TERMS else word.rstrip("0123456789") for word in words if not word.isdigit()]
    parent_words = ancestors[-1][-1:] if ancestors else []
    if _SECRET_OBJECT_TERMS.intersection(parent_words) and not is_code_name(path) and not is_timestamp_name(path):
        return True
    # The term must end the name, or precede generic suffixes as in `email_address_hash`.
    words = parent_words + words if words else []
    while words:
        if words[-1] in _SECRET_TERMS or "".join(words[-2:]) in _SECRET_TERMS:
            return True
        if words.pop() not in _GENERIC_SUFFIXES:
            break
    return False


def _to_singular(word: str) -> str:
    """`tokens` and `pins` are usually counts."""
    return word[:-1] if word.endswith("s") and word[:-1] in _SECRET_TERMS - {"token", "pin"} else word


def infer_event_time_path(timestamp_paths: Iterable[Path]) -> Path | None:
    """The path whose name best indicates the time of the event itself; the first one in case of a tie."""

    def rank_path(path: Path) -> tuple[bool, bool, bool, bool]:
        name_words = set(split_field_name(path))
        return (
            bool(name_words & _SECONDARY_TIME_WORDS),
            not name_words & _EVENT_TIME_WORDS,
            not name_words <= _TIMESTAMP_WORDS,
            not name_words & _START_TIME_WORDS,
        )

    paths = (path for path in timestamp_paths if not path.list_path)
    candidates = (path for path in paths if _NON_EVENT_TIME_WORDS.isdisjoint(split_field_name(path)))
    return min(candidates, key=rank_path, default=None)
