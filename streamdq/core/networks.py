"""IP addresses and networks as NumPy arrays. An IPv4-mapped IPv6 address is the IPv4 address that it contains."""

import re
from collections.abc import Iterable
from functools import partial
from socket import AF_INET, AF_INET6, inet_pton
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from streamdq.core.batch import Mask
from streamdq.core.rules.text import IPV4_PATTERN, IPV6_PATTERN

type _Octets = NDArray[np.uint8]  # one row for each address
_MAPPED_PREFIX = np.frombuffer(bytes(10) + b"\xff\xff", np.uint8)
_MAPPED_PREFIX_BITS, _IPV6_BITS = 96, 128
_MIN_POLARS_TEXT_COUNT = 200  # below this, the fixed cost of a Polars call exceeds the cost of `re`
_HOST_MASKS = np.packbits(np.arange(_IPV6_BITS) >= np.arange(_IPV6_BITS + 1)[:, None], axis=1)  # by prefix length


class InvalidNetworkError(ValueError):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


class Addresses(NamedTuple):
    octets: _Octets  # 16 in a row, with IPv4 in its mapped form
    is_valid: Mask
    is_ipv4: Mask  # in either form
    is_ipv4_text: Mask


class Networks(NamedTuple):
    first_octets: _Octets
    last_octets: _Octets
    is_ipv4: Mask


def parse_addresses(texts: pl.Series) -> Addresses:
    """Accept the text that the formats `ipv4` and `ipv6` do. `inet_pton` alone accepts more on some platforms."""
    octets = np.zeros((len(texts), 16), np.uint8)
    is_valid = is_ipv4 = is_ipv4_text = _match_texts(texts, IPV4_PATTERN)
    octets[:, :12] = _MAPPED_PREFIX
    octets[is_ipv4_text, 12:] = _pack_addresses(texts, is_ipv4_text, AF_INET).reshape(-1, 4)
    if not is_ipv4_text.all():
        is_ipv6_text = _match_texts(texts, IPV6_PATTERN)
        octets[is_ipv6_text] = _pack_addresses(texts, is_ipv6_text, AF_INET6).reshape(-1, 16)
        is_valid = is_ipv4_text | is_ipv6_text
        prefixes = octets[:, :12]
        is_ipv4 = is_valid & (prefixes == _MAPPED_PREFIX).all(axis=1)
    return Addresses(octets, is_valid, is_ipv4, is_ipv4_text)


def parse_networks(texts: pl.Series) -> Networks:
    """Parse CIDR notation, or single addresses. Raise `InvalidNetworkError` for other text."""
    address_texts, length_texts = texts.str.splitn("/", 2).struct.unnest()
    addresses = parse_addresses(address_texts)
    has_valid_length = length_texts.str.contains("^[0-9]{1,3}$").fill_null(True).to_numpy()
    _reject_networks(~(addresses.is_valid & has_valid_length), "is not one network, such as 192.0.2.0/24")
    written_lengths = length_texts.cast(pl.Int64).fill_null(0).to_numpy()
    mapped_lengths = written_lengths + _MAPPED_PREFIX_BITS * addresses.is_ipv4_text
    lengths = np.where(length_texts.is_null().to_numpy(), _IPV6_BITS, mapped_lengths)
    _reject_networks(lengths > _IPV6_BITS, "has a prefix that is longer than its address")
    host_masks = _HOST_MASKS[lengths]
    host_bits = addresses.octets & host_masks
    _reject_networks(np.any(host_bits, axis=1), "has host bits set; correct its address or its prefix length")
    # Lists of reserved IPv6 networks have this entry, and do not mean IPv4 traffic.
    is_mapped_range = addresses.is_ipv4 & ~addresses.is_ipv4_text & (lengths == _MAPPED_PREFIX_BITS)
    _reject_networks(is_mapped_range, "would match every IPv4 address; remove it, or write 0.0.0.0/0")
    return Networks(addresses.octets, addresses.octets | host_masks, addresses.is_ipv4)


class NetworkSet:
    """The first and the last addresses of networks that may overlap, sorted separately for each IP version.

    If N networks start at or before an address, it is in one of them unless N networks end before it.
    """

    def __init__(self, chunks: Iterable[Networks]) -> None:
        empty_keys = _split_keys(np.zeros((0, 16), np.uint8), np.zeros(0, bool))
        first_keys, last_keys = [empty_keys], [empty_keys]
        for networks in chunks:
            first_keys.append(_split_keys(networks.first_octets, networks.is_ipv4))
            last_keys.append(_split_keys(networks.last_octets, networks.is_ipv4))
        self._first_keys = [np.sort(np.concatenate(keys)) for keys in zip(*first_keys, strict=True)]
        self._last_keys = [np.sort(np.concatenate(keys)) for keys in zip(*last_keys, strict=True)]

    def __len__(self) -> int:
        return sum(map(len, self._first_keys))

    def find_members(self, addresses: Addresses) -> Mask:
        """The result for an invalid address is unspecified."""
        is_member = np.zeros(len(addresses.octets), bool)
        version_masks, version_keys = (
            (addresses.is_ipv4, ~addresses.is_ipv4),
            _split_keys(addresses.octets, addresses.is_ipv4),
        )
        for mask, keys, first_keys, last_keys in zip(
            version_masks, version_keys, self._first_keys, self._last_keys, strict=True
        ):
            if len(keys) and len(first_keys):
                started_counts = first_keys.searchsorted(keys, "right")
                nth_last_keys = last_keys[started_counts - 1]
                is_member[mask] = (started_counts > 0) & (nth_last_keys >= keys)
        return is_member


def _match_texts(texts: pl.Series, pattern: str) -> Mask:
    if len(texts) < _MIN_POLARS_TEXT_COUNT:
        return np.fromiter(map(bool, map(re.compile(pattern).fullmatch, texts.to_list())), bool, len(texts))
    return texts.str.contains(f"^{pattern}$").to_numpy()


def _pack_addresses(texts: pl.Series, mask: Mask, family: int) -> _Octets:
    selected_texts = texts if mask.all() else texts.filter(mask)
    return np.frombuffer(b"".join(map(partial(inet_pton, family), selected_texts.to_list())), np.uint8)


def _split_keys(octets: _Octets, is_ipv4: Mask) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the IPv4 and the IPv6 addresses as arrays that sort in address order."""
    ipv4_words, ipv6_octets = octets.view(">u4")[:, 3], octets[~is_ipv4]
    return ipv4_words[is_ipv4].astype(np.uint32), ipv6_octets.view("S16").ravel()


def _reject_networks(is_invalid: Mask | np.bool_, problem: str) -> None:
    if is_invalid.any():
        raise InvalidNetworkError(int(is_invalid.argmax()), problem)
