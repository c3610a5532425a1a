"""The kinds of value that settings take, as people write them in YAML and on a command line."""

from __future__ import annotations

import copy
import json
import re
from typing import TYPE_CHECKING, Any, Dict, List, Literal, Optional, Tuple, TypeVar, Union

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from maskwork.pixels import MAX_BANDS

if TYPE_CHECKING:
    from typing import Annotated
else:
    from typing_extensions import Annotated

_S = TypeVar("_S", bound="Settings")


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    def part(self, kind: type[_S]) -> _S:
        """Only the settings that `kind` has."""
        return kind.model_construct(**{name: getattr(self, name) for name in kind.model_fields})

    def as_stored(self) -> dict[str, Any]:
        """Plain values. A caller's own data set cannot be stored."""
        return json.loads(json.dumps(self.model_dump(warnings=False), default=lambda data: None))

    def replace(self: _S, **changes: Any) -> _S:
        valid = self.model_validate(changes)
        return self.model_copy(update={name: getattr(valid, name) for name in changes})


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)


def _as_list(value: Any) -> Any:
    """One value, or several in one string, stand for a list."""
    if isinstance(value, str):
        return re.findall(r"[^\s,\[\]()]+", value)
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _as_pair(value: Any) -> Any:
    """One value stands for both."""
    values = _as_list(value)
    return values * 2 if len(values) == 1 else values


def _as_size(value: Any) -> Any:
    return _as_pair(value.lower().replace("x", " ") if isinstance(value, str) else value)


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the smaller value comes first")
    return pair


def _from_yaml(value: Any) -> Any:
    try:
        return yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        raise ValueError("this is not valid YAML") from None


def _typed_values(value: Any) -> Any:
    value = _from_yaml(value)
    if not isinstance(value, dict):
        return value
    typed = {key: _from_yaml(copy.copy(item)) for key, item in value.items()}
    if not isinstance(engine := typed.get("engineOptions", {}), dict):
        raise ValueError("engineOptions must be a mapping")
    for name, item in engine.items():  # Poplar takes them all as text
        engine[name] = str(item).lower() if isinstance(item, bool) else str(item)
    return typed


class GivenData:
    """A Python caller's own data set, in the place of a path."""

    def __init__(self, data: Any) -> None:
        self.data = data


def _path_or_data(value: Any) -> Any:
    if value is None or isinstance(value, (str, GivenData)):
        return value
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, bool) or (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise ValueError("give one path")
    return GivenData(value)


def _with_a_capture(pattern: str | None) -> str | None:
    try:
        if pattern is not None and not re.compile(pattern).groups:
            raise ValueError("put brackets around the part that names the group, as in '(patient[0-9]+)_'")
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return pattern


def _in_pairs(value: Any) -> Any:
    if value in ("auto", ["auto"], None):
        return value and "auto"
    flat = [number for part in _as_list(value) for number in _as_list(part)]
    if len(flat) % 2:
        raise ValueError("give LOW HIGH for all channels, or such a pair for each")
    pairs = [(float(str(low)), float(str(high))) for low, high in zip(flat[::2], flat[1::2])]
    if not all(high - low >= 1e-30 and max(abs(low), abs(high)) <= 1e30 for low, high in pairs):
        raise ValueError("give LOW below HIGH, and both must fit in a float32")
    return pairs


Listed = BeforeValidator(_as_list)
Count = Annotated[int, Field(gt=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Side = Annotated[int, Field(gt=0, le=8192)]
HeightWidth = Annotated[Tuple[Side, Side], BeforeValidator(_as_size)]
Range = Annotated[Tuple[Positive, Positive], Listed, AfterValidator(_ascending)]
ShareRange = Annotated[Tuple[PositiveShare, PositiveShare], Listed, AfterValidator(_ascending)]
SharePair = Annotated[Tuple[Share, Share], Listed]
Beta = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[Tuple[Beta, Beta], Listed]
Counts = Annotated[List[Count], Listed]
Precision = Literal["auto", "fastest", "float32", "bfloat16", "float16"]
Blocks = Annotated[List[Annotated[int, Field(ge=0)]], Listed]
Resolutions = Annotated[List[HeightWidth], Listed]
Shares = Annotated[List[PositiveShare], Listed]
Positives = Annotated[List[Positive], Listed]
Options = Annotated[Dict[str, Union[bool, int, float, str, List[str], Dict[str, str]]], BeforeValidator(_typed_values)]
Pattern = Annotated[Optional[str], AfterValidator(_with_a_capture)]
Words = Annotated[List[str], BeforeValidator(lambda value: value if isinstance(value, (list, tuple)) else [value])]
MaskValue = Annotated[
    Optional[str],
    BeforeValidator(lambda value: ",".join(map(str, value)) if isinstance(value, (list, tuple)) else value),
]
DataPath = Annotated[Any, AfterValidator(_path_or_data)]
PerBand = Field(min_length=1, max_length=MAX_BANDS)
Bands = Annotated[List[Annotated[int, Field(ge=0, lt=MAX_BANDS)]], PerBand, Listed]
PixelRanges = Annotated[
    Union[Literal["auto"], Annotated[List[Tuple[float, float]], PerBand]],
    BeforeValidator(_in_pairs),
]
Means = Annotated[List[Share], PerBand, Listed]
Spreads = Annotated[List[Annotated[float, Field(ge=1e-3, le=10)]], PerBand, Listed]
Aspect = Annotated[float, Field(ge=1e-3, le=1e3)]
AspectRange = Annotated[Tuple[Aspect, Aspect], Listed, AfterValidator(_ascending)]
Few = Annotated[int, Field(gt=0, le=10_000)]
Switch = Annotated[bool, BeforeValidator(lambda value: value or False)]


class MaskConfig(Settings):
    """One entry of V-JEPA's `cfgs_mask`. The budgets are those of the outputs, after `inv_block` has swapped them."""

    spatial_scale: Annotated[ShareRange, BeforeValidator(_as_pair)] = (0.2, 0.8)
    aspect_ratio: Annotated[Range, BeforeValidator(_as_pair)] = (0.3, 3.0)
    temporal_scale: Annotated[ShareRange, BeforeValidator(_as_pair)] = (1.0, 1.0)
    num_blocks: PositiveInt = 1
    max_temporal_keep: PositiveShare = 1.0
    max_keep: Optional[PositiveInt] = None
    full_complement: Switch = False
    pred_full_complement: Switch = False
    inv_block: Switch = False
    context_budget: Optional[PositiveInt] = None
    target_budget: Optional[PositiveInt] = None


MaskConfigs = Annotated[List[MaskConfig], BeforeValidator(_from_yaml)]
