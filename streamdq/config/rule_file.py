"""The settings models of a rule file."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    StrictBool,
    StrictInt,
    TypeAdapter,
    model_validator,
)

from streamdq.core.errors import ConfigError
from streamdq.core.fieldtypes import DECIMAL_PRECISION, DEFAULT_SCALE, TimeUnit
from streamdq.core.monitors.monitor import MonitorSettings
from streamdq.core.rules.base import Keyword
from streamdq.core.rules.unique import Window
from streamdq.core.settings import RelativePath, Settings, prefix_config_errors
from streamdq.core.transform.masks import MaskMethod
from streamdq.core.units import UnitFraction
from streamdq.infra import plugins

MAX_ENTRIES = 2000
MAX_CASES = 200
MAX_MONITORS = 100
MAX_TRANSFORMS = 100
MODIFIER_KEYS = ("on_fail", "when", "sample")

type Keywords = dict[str, tuple[type[Keyword], Any]]  # each keyword's class and validated setting, by name


class KeywordOrigin(NamedTuple):
    base_directory: Path  # of the file that defines the keyword
    modifiers: dict[str, Any] | None  # its validated `on_fail`, `when` and `sample`; None for those of its entry


class MergedEntry(dict[str, Any]):
    """The data of a field or check in a file with `include`, whose keywords may come from several files."""

    def __init__(self, data: dict[str, Any], origins: dict[str, KeywordOrigin]) -> None:
        super().__init__(data)
        self.origins = origins


class RuleSettings(Settings):
    """Any further key is a rule keyword."""

    model_config = ConfigDict(extra="allow")

    on_fail: Literal["quarantine", "warn"] = "quarantine"
    """With `warn`, a failure is counted and the record stays clean."""
    sample: Annotated[UnitFraction, Field(gt=0)] = 1.0
    """The fraction of records to check."""
    when: str | None = None
    """A SQL condition. Only records for which it is true are checked."""
    within: Window | None = None
    """The window of `max_count`."""
    _origins: dict[str, KeywordOrigin] = PrivateAttr({})

    @model_validator(mode="wrap")
    @classmethod
    def _copy_origins(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        settings = handler(data)
        if isinstance(data, MergedEntry):
            settings._origins = data.origins
        return settings

    def get_base_directory(self, keyword_name: str, default: Path) -> Path:
        return self._origins[keyword_name].base_directory if keyword_name in self._origins else default

    def select_keyword_settings(self, keyword_name: str) -> tuple[Self, tuple[str, ...]]:
        """Return the settings of one keyword's rule, and the keys that lead from this entry to its `when`."""
        origin = self._origins.get(keyword_name)
        if origin is None or origin.modifiers is None:
            return self, ()
        defaults = {"on_fail": "quarantine", "sample": 1.0, "when": None}
        return self.model_copy(update=defaults | origin.modifiers), (keyword_name,)

    @classmethod
    def get_allowed_keys(cls) -> list[str]:
        return [*plugins.list_plugin_names("rule"), *super().get_allowed_keys()]

    def parse_keywords(self, base_directory: Path) -> Keywords:
        """Validate each keyword's setting. A boolean keyword that is set to false is omitted."""
        keywords = {}
        for name, setting in (self.model_extra or {}).items():
            with prefix_config_errors(name):
                keyword_class = plugins.load_plugin("rule", name)
                if setting is None:
                    raise ConfigError("needs a value")
                context = {"base_directory": self.get_base_directory(name, base_directory)}
                setting = get_setting_adapter(keyword_class).validate_python(setting, context=context)
            if setting is not False or keyword_class.setting is not StrictBool:
                keywords[name] = keyword_class, setting
        if self.within and "max_count" not in keywords:
            raise ConfigError("is the window of max_count; for uniqueness, write unique_within", ("within",))
        return keywords


class FieldSettings(RuleSettings):
    unit: TimeUnit | None = None
    """The timestamp is an epoch number in this unit. Without one it is ISO 8601 text."""
    scale: Annotated[StrictInt, Field(ge=0, le=DECIMAL_PRECISION)] = DEFAULT_SCALE
    """The decimal's digits after the point, of 38 in total. A value that needs more digits fails `type`."""
    quoted: StrictBool = False
    """The decimal may also be JSON text, such as "12.30"."""
    sensitive: StrictBool = False
    """Redacts the value, including nested values, in messages, logs and metrics."""
    mask: MaskMethod | None = None
    """In the clean topic, replaces a string with its keyed hash, or removes the field. The key is STREAMDQ_MASK_KEY."""


class CheckSettings(RuleSettings):
    field: str | None = None
    """The field that the keywords apply to."""
    fields: Annotated[list[str], Field(min_length=1)] | None = None
    """The fields that form a composite id, for `unique_within` or `max_count`."""


class CaseSettings(Settings):
    fields: dict[str, FieldSettings] = {}
    """The rules of this case by field path. Each keyword creates a rule named CASE/FIELD.KEYWORD."""
    checks: dict[str, CheckSettings] = {}
    """Each creates a rule named CASE/NAME."""


_OptionalCase = Annotated[
    CaseSettings, BeforeValidator(lambda data: {} if data is None else data, json_schema_input_type=CaseSettings | None)
]


class VariantSettings(Settings):
    by: str
    """The field whose value selects a record's case."""
    cases: Annotated[dict[str, _OptionalCase], Field(min_length=1, max_length=MAX_CASES)]
    """The further rules for each value. A record with any other value, or none, fails the rule `variants`."""
    on_fail: Literal["quarantine", "warn"] = "quarantine"
    """With `warn`, a record that has no case is counted, and only the common rules apply to it."""


class RuleFile(Settings):
    include: list[RelativePath] = []
    """Rule files to merge into this one, in order. This file's own keywords win."""
    event_time: str | None = None
    """The timestamp field that holds the event time."""
    transform: Annotated[list[str], Field(max_length=MAX_TRANSFORMS)] = []
    """SQL assignments, such as `currency = upper(currency)`. They change the record in order, before the rules."""
    fields: Annotated[dict[str, FieldSettings], Field(max_length=MAX_ENTRIES)] = {}
    """Rules by field path. Each keyword creates a rule named FIELD.KEYWORD."""
    checks: Annotated[dict[str, CheckSettings], Field(max_length=MAX_ENTRIES)] = {}
    """Explicitly named rules."""
    variants: VariantSettings | None = None
    """Fields and checks that apply only to one type of record."""
    monitors: Annotated[dict[str, MonitorSettings], Field(max_length=MAX_MONITORS)] = {}
    """Measures over trailing windows, by name."""

    def iter_sections(self) -> Iterator[tuple[tuple[str, ...], RuleFile | CaseSettings]]:
        """Yield the key path and the settings of each mapping that has `fields` and `checks`."""
        yield (), self
        for name, case in self.variants.cases.items() if self.variants else ():
            yield ("variants", "cases", name), case


@cache
def get_setting_adapter(keyword_class: type[Keyword]) -> TypeAdapter[Any]:
    return TypeAdapter(keyword_class.setting)
