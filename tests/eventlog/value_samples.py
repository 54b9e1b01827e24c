"""Classes and values that are hard to store whole."""

import enum
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta, tzinfo
from functools import cached_property
from typing import Annotated, Any, Generic, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
from pydantic import BaseModel, Field

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")
MORNING = datetime(2027, 3, 27, 9, tzinfo=BERLIN)
SECOND_HALF_PAST_TWO = datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN, fold=1)


class Planet(enum.Enum):
    EARTH = (5.97, 6.37)
    MARS = (0.64, 3.39)


class Odd(enum.Enum):
    HALF = 0.5
    DAY = date(2026, 1, 2)
    OPAQUE = object()
    RAW = b"\xff"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass
class Approve:
    reason: str


@dataclass
class Reject:
    reason: str


@dataclass
class Escalate(Reject):
    to: str = "legal"


@dataclass
class Review:
    verdicts: list[Approve | Reject]
    earlier: "Review | None" = None


@dataclass
class Doubled:
    amount: float

    def __post_init__(self):
        self.amount *= 2


@dataclass
class Box(Generic[T]):
    held: T


@dataclass
class Stamped:
    text: str
    id: UUID = field(default_factory=uuid4)


class Slot(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    starts_at: datetime
    seats: Annotated[int, msgspec.Meta(ge=1)] = 1
    room: str | msgspec.UnsetType = msgspec.UNSET


class Span(NamedTuple):
    start: datetime
    planet: Planet = Planet.EARTH


class Entry(TypedDict):
    at: datetime
    note: NotRequired[str]


class Patch(BaseModel):
    name: str | None = None
    phone: str | None = None


class Yes(BaseModel):
    why: str


class No(BaseModel):
    why: str


class Ticket(BaseModel, extra="allow"):
    id: UUID = Field(default_factory=uuid4)
    patches: list[Patch] = []
    owner: str = None

    @cached_property
    def size(self):
        return len(self.patches)


class Swapped(BaseModel):
    new: str = Field(alias="old")
    old: str = Field(alias="older")


class Price(BaseModel):
    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


class Meeting(BaseModel, strict=True):
    at: datetime
    link: pydantic.HttpUrl | None = None
    planet: Planet = Planet.MARS


class Page(BaseModel, Generic[T]):
    items: list[T]


class Upload(BaseModel):
    data: bytes
    tags: set[str]
    sizes: dict[int, float]


class Account(BaseModel):
    token: str = Field("", exclude=True)
    anything: Any = None
    _visits: int = 0


class Login(BaseModel):
    password: str

    @pydantic.field_serializer("password")
    def hidden(self, password):
        return "***"


class LongPatch(Patch):
    address: str


class Seasonal(tzinfo):
    def utcoffset(self, moment):
        return None if moment is None else timedelta(hours=1)


def visited():
    account = Account()
    account._visits = 3
    return account


def with_cache():
    ticket = Ticket()
    ticket.patches.append(Patch(phone=None))
    assert ticket.size == 1
    return ticket


def seen(value):
    """All that a user could notice, found another way than the codec does."""
    if isinstance(value, BaseModel):
        parts = {name: getattr(value, name) for name in type(value).model_fields}
        kind = value.__pydantic_generic_metadata__["origin"] or type(value)
        return kind, seen(parts), seen(value.model_extra), value.model_fields_set
    if isinstance(value, msgspec.Struct):
        return type(value), seen(msgspec.structs.asdict(value))
    if attrs.has(type(value)):
        return type(value), seen(attrs.asdict(value, recurse=False))
    if hasattr(value, "__dataclass_fields__"):
        return type(value), seen(vars(value))
    if isinstance(value, dict):
        return [(seen(key), seen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [seen(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if isinstance(value, datetime | time):
        return value.isoformat(), value.fold, getattr(value.tzinfo, "key", None)
    return type(value), repr(value)
