"""The parts of an Open Data Contract Standard (version 3) contract that apply to records."""

from typing import Any

import msgspec


class _ContractStruct(msgspec.Struct, rename="camel", kw_only=True):
    pass


class Quality(_ContractStruct):
    type: str = "library"
    name: str | None = None
    description: str | None = None
    severity: str | None = None
    metric: str | None = None
    rule: str | None = None  # the name of `metric` before version 3.1
    arguments: dict[str, Any] = {}
    valid_values: list[Any] | None = None  # before version 3.1; now in `arguments`
    query: str = ""
    engine: str | None = None
    unit: str | None = None
    must_be: Any = None
    must_be_less_than: float | None = None
    must_be_less_or_equal_to: float | None = None
    must_not_be: Any = None
    must_be_greater_than: Any = None
    must_be_greater_or_equal_to: Any = None
    must_be_between: Any = None
    must_not_be_between: Any = None


class Element(_ContractStruct):
    """A table or topic, or one of its properties."""

    name: str = ""
    physical_name: str | None = None
    description: str | None = None
    business_name: str | None = None
    logical_type: str | None = None
    logical_type_options: dict[str, Any] = {}
    physical_type: str | None = None
    required: bool = False
    unique: bool = False
    primary_key: bool = False
    classification: str | None = None
    properties: list[Element] = []
    items: Element | None = None
    quality: list[Quality] = []
    relationships: list[Any] = []

    @property
    def stored_name(self) -> str:
        return self.physical_name or self.name


class ServiceLevel(_ContractStruct):
    property: str
    value: Any = None
    unit: str | None = None
    element: str | None = None


class Contract(_ContractStruct):
    api_version: str
    schema: list[Element] = []
    sla_properties: list[ServiceLevel] = []
    sla_default_element: str | None = None
