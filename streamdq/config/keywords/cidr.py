"""Rules that look an IP address up in a list of networks."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, ClassVar

import numpy as np
import polars as pl
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationInfo

from streamdq.config.keywords.lookup import select_values
from streamdq.config.keywords.lookup_files import LookupFile, LookupReader, expand_path_shorthand
from streamdq.core.batch import Mask
from streamdq.core.errors import ConfigError
from streamdq.core.networks import InvalidNetworkError, Networks, NetworkSet, parse_addresses, parse_networks
from streamdq.core.rules.base import Condition, Failures, Scope
from streamdq.core.table import Table

_COMMENT_PATTERN = r"\s*#.*|(?:^|\s+);.*"  # a semicolon directly after a network is more likely a separator
_NETWORK_LIKE_PATTERN = re.compile(r"(?:[0-9]+\.[0-9.]+|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+)(?:/[0-9]+)?")
_NetworkList = Annotated[list[str], Field(min_length=1)]


@cache
def _get_list_adapter() -> TypeAdapter[list[str]]:
    return TypeAdapter(_NetworkList)


def _parse_setting(setting: Any, info: ValidationInfo) -> list[str] | LookupFile:
    """A union would report the error of each alternative."""
    if isinstance(setting, list):
        return _get_list_adapter().validate_python(setting)
    if not isinstance(setting, str | dict) or _NETWORK_LIKE_PATTERN.fullmatch(str(setting)):
        raise ValueError("must be a list of networks, such as [192.0.2.0/24], or a file")
    return LookupFile.model_validate(expand_path_shorthand(setting), context=info.context)


class InCidr(Condition):
    """The value is an IP address in one of these networks: a list, a text file, or the {path, column} of a table."""

    setting = Annotated[Any, BeforeValidator(_parse_setting, json_schema_input_type=_NetworkList | str | LookupFile)]
    types, dimension = ("string",), "consistency"
    is_deny_list: ClassVar[bool] = False

    def __init__(self, setting: list[str] | LookupFile, scope: Scope) -> None:
        super().__init__(setting, scope)
        if isinstance(setting, LookupFile):
            reader = LookupReader(setting, scope.surroundings.read(setting.path))
            self._networks = NetworkSet(self._iter_file_networks(reader))
            if not self._networks:
                reader.check_empty_list(is_deny_list=self.is_deny_list)
            self._problem = f"{'in' if self.is_deny_list else 'not in'} a network of {setting.path.name}"
        else:
            try:
                self._networks = NetworkSet([parse_networks(pl.Series(setting))])
            except InvalidNetworkError as error:
                raise ConfigError(f"{self.columns[0].show(setting[error.index])} {error}", (error.index,)) from None
            self._problem = "in a denied network" if self.is_deny_list else "not in an allowed network"

    def _iter_file_networks(self, reader: LookupReader) -> Iterator[Networks]:
        for line_numbers, cells in reader.iter_chunks():
            texts = pl.Series(cells if reader.is_text else list(map(str, cells)), dtype=pl.String)
            if reader.is_plain_text:
                texts = texts.str.replace(_COMMENT_PATTERN, "")
                has_network = texts != ""
                texts, line_numbers = texts.filter(has_network), line_numbers[has_network.to_numpy()]
            try:
                yield parse_networks(texts)
            except InvalidNetworkError as error:
                problem = f"{self.columns[0].show(texts[error.index])} {error}"
                raise reader.build_error(line_numbers[error.index], problem) from None

    def failures(self, table: Table, row_mask: Mask) -> Failures:
        column = self.columns[0]
        values, has_value = select_values(table, column, row_mask)
        addresses = parse_addresses(values)
        is_invalid, mask = np.zeros((2, len(row_mask)), bool)
        is_invalid[has_value] = ~addresses.is_valid
        mask[has_value] = ~addresses.is_valid | (self._networks.find_members(addresses) == self.is_deny_list)

        def explain_elements(indices: list[int]) -> list[str]:
            pairs = zip(table.describe(column, indices), is_invalid[indices].tolist(), strict=True)
            return [f"{text}, {'not an IP address' if is_malformed else self._problem}" for text, is_malformed in pairs]

        return Failures(mask, explain_elements)


class NotInCidr(InCidr):
    """The value is an IP address in none of these networks: a list, a text file, or the {path, column} of a table."""

    is_deny_list = True
