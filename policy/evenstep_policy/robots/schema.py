"""What a robot's description may hold, and the `RobotSpec` that it gives. Only `description.py` imports it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from evenstep_policy.errors import InvalidInput
from evenstep_policy.robots.base import DEFAULT_SETTINGS, RATES, WHOLE_STATE, Cameras, Caption, Column, RobotSpec
from evenstep_policy.robots.normalization import METHODS, Normalization, read_statistics, read_statistics_file
from evenstep_policy.validation import Fault, Schema, checked_number, need, number, refuse_unknown

_UNIT_SPELLINGS = {"rad": "radian", "deg": "degree", "m": "metre", "meter": "metre", "%": "percent"}
_MAX_CAMERAS, _MAX_WIDTH, _LARGEST = 8, 256, 1e12


def _spelled_out(unit: Any) -> str | None:
    singular = str(unit).lower().removesuffix("s")
    return _UNIT_SPELLINGS.get(singular, singular) or None


def _printable(view: str) -> str:
    if not view.isprintable():
        raise Fault(f"got {view!r:.60}, need a sentence on one line")
    return view


def _check_distinct(names: list[str], most: int, key: str = "") -> None:
    if len(set(names)) != len(names) or len(names) > most:
        raise Fault(f"got {', '.join(names):.200}; need at most {most} names, each once", key)


def _for_each_value(value: Any, info: ValidationInfo, lowest: float) -> tuple[float, ...]:
    width = info.data.get("width", 1)
    if len(values := value if isinstance(value, list) else [value] * width) != width:
        raise Fault(f"got {len(values)} values, need one number or {width}")
    return tuple(checked_number(each, lowest, _LARGEST) for each in values)


def _check_columns(columns: list["ColumnSchema"]) -> list["ColumnSchema"]:
    _check_distinct(names := [column.name for column in columns], _MAX_WIDTH)
    if WHOLE_STATE in names and len(names) > 1:
        raise Fault(f"{WHOLE_STATE!r} names all columns together; call this one something else")
    return columns


_NAME = re.compile(r"^\w[\w.-]{0,63}\Z")
Name = Annotated[str, Field(pattern=_NAME), need("up to 64 letters, digits, underscores, dots or dashes")]
Side = Annotated[int, number(16, 4096, whole=True)]
Size = Annotated[tuple[Side, Side], Field(strict=False), need("[height, width], each a whole number from 16 to 4096")]
Unit = Annotated[Literal["radian", "degree", "metre", "fraction", "percent"] | None, BeforeValidator(_spelled_out)]


class ColumnSchema(Schema):
    name: Name
    width: Annotated[int, number(1, _MAX_WIDTH, whole=True)]
    unit: Unit = None
    flip: bool = False
    limits: Any = None
    max_velocity: Any = None
    max_acceleration: Any = None
    max_jerk: Any = None
    max_jump: Any = None

    @field_validator("limits")
    @classmethod
    def _range(cls, limits: Any, info: ValidationInfo) -> Any:
        if not isinstance(limits, list) or len(limits) != 2:
            raise Fault(f"got {limits!r:.60}, need [lowest, highest], each a number or a list")
        lowest, highest = (_for_each_value(edge, info, -_LARGEST) for edge in limits)
        if any(low >= high for low, high in zip(lowest, highest, strict=True)):
            raise Fault("need each lowest value below its highest")
        return lowest, highest

    @field_validator(*RATES)
    @classmethod
    def _rate(cls, rate: Any, info: ValidationInfo) -> Any:
        return _for_each_value(rate, info, 1e-6)

    def column(self) -> Column:
        rates = (getattr(self, rate) for rate in RATES)
        return Column(self.name, self.width, self.unit or "", self.flip, self.limits, *rates)


Columns = Annotated[list[ColumnSchema], Field(min_length=1), AfterValidator(_check_columns)]


class _Cameras(Schema):
    rows: Annotated[list[Annotated[list[Name], Field(min_length=1)]], Field(min_length=1)]
    resize: Literal["droid", "pillow", "lerobot", "letterbox"]
    view_size: Size | None = None
    picture_size: Size | None = None
    resolution: Annotated[str | None, BeforeValidator(str)] = None
    turn: dict[str, Literal["rotate180", "flip"] | None] = {}
    optional: list[Name] = []
    spare: list[Name] = []
    aliases: dict[Name, Name] = {}

    @model_validator(mode="after")
    def _fit(self) -> Self:
        _check_distinct(names := [name for row in self.rows for name in row], _MAX_CAMERAS, "rows")
        if self.view_size is None and self.picture_size is None:
            raise Fault("missing; need [height, width] as in training", "view_size")
        refuse_unknown(self.turn, names, "turn.")
        for key in ("optional", "spare", "aliases"):
            if getattr(self, key) and self.resize != "letterbox":
                raise Fault("only a model that sees each camera apart has it; leave it out", key)
        refuse_unknown(dict.fromkeys(self.optional), names, "optional.")
        refuse_unknown(dict.fromkeys(self.aliases.values()), [*names, *self.spare], "aliases.")
        _check_distinct([*names, *self.spare, *self.aliases], 3 * _MAX_CAMERAS, "aliases")
        return self

    def cameras(self) -> Cameras:
        turn = {name: turn for name, turn in self.turn.items() if turn}
        rows = tuple(map(tuple, self.rows))
        apart = tuple(dict.fromkeys(self.optional)) or None, tuple(self.spare) or None, self.aliases or None
        return Cameras(rows, self.view_size, self.resize, self.picture_size, self.resolution, turn, *apart)


class _Caption(Schema):
    format: Literal["json", "plain"] | None = None
    view: Annotated[str, AfterValidator(_printable)] = ""
    idle_frame: bool = False
    style: Literal["training", "http"] = "training"


class _Units(Schema):
    normalization: Literal[*METHODS] = "none"  # type: ignore[valid-type]
    statistics: Any = None  # an object, or a file's name

    def read(self, path: str, folder: Path, width: int) -> Normalization:
        method, statistics, field = self.normalization, self.statistics, f"{path}.statistics"
        if method == "none":
            if statistics is not None:
                raise InvalidInput(field, "got them, but normalization is none; name the method that training used")
            return Normalization()
        if isinstance(statistics, str):
            statistics = read_statistics_file(statistics, folder)
        if not isinstance(statistics, dict):
            flag = ", or pass --action-stats-path" if path == "actions" else ""
            raise InvalidInput(field, f"{method} needs the training data's; name their JSON file{flag}")
        return read_statistics(field, method, statistics, width)


class _State(_Units):
    rows: Annotated[int, number(0, 1024, whole=True)]
    width: Annotated[int | None, number(1, _MAX_WIDTH, whole=True)] = None


class _Actions(_Units):
    normalization: Literal[*METHODS]  # type: ignore[valid-type]
    absolute: bool | None = None


class RobotSchema(Schema):
    version: Any = None  # checked first, since a newer one may have other keys
    name: Name | None = None
    domain: Annotated[str | int, need("a name or a number")]
    cameras: _Cameras
    caption: _Caption = _Caption()
    columns: Columns
    state: _State = _State(rows=0)
    actions: _Actions
    settings: dict[str, Any] = {}  # the policy checks their values, among which null has a meaning

    @model_validator(mode="after")
    def _fit(self) -> Self:
        refuse_unknown(self.settings, list(DEFAULT_SETTINGS), "settings.")
        state, actions = self.state, self.actions
        if state.rows and "normalization" not in state.model_fields_set and actions.normalization != "none":
            raise Fault("missing; need it since actions are normalised, even if it is none", "state.normalization")
        rated = [rate for rate in RATES for column in self.columns if getattr(column, rate)]
        if rated and not actions.absolute:
            raise Fault("only absolute actions have it; set actions.absolute, or leave it out", f"columns.{rated[0]}")
        return self

    def robot(self, folder: Path, name: str) -> RobotSpec:
        width = sum(column.width for column in self.columns)
        return RobotSpec(
            name=self.name or name,
            domain=str(self.domain),
            cameras=self.cameras.cameras(),
            caption=Caption(**vars(self.caption)),
            columns=tuple(column.column() for column in self.columns),
            state_rows=self.state.rows,
            state_normalization=self.state.read("state", folder, self.state.width or width),
            action_normalization=self.actions.read("actions", folder, width),
            absolute=self.actions.absolute,
            settings=self.settings,
            state_width=self.state.width,
        )
