"""What JSON has no place for: a time's zone, and notes on the object that a record became.

Notes lie under one reserved key, and a plain read leaves them out. No value may hold that key, so
whoever sends an answer cannot forge them.
"""

import datetime
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict, cast
from zoneinfo import ZoneInfo

from .parts import Changed, class_of, fields_of, is_model, is_record, is_root_model, name_of

NOTES_KEY = "$graphfold"
STORED_NOTES_KEY = f'"{NOTES_KEY}":'.encode()

# As in RFC 9557: 2027-03-27T09:00:00+01:00[Europe/Berlin]
_ZONED = re.compile(r"([^\[]+)(?:\[([^\]=]+)\])?(\[_fold=1\])?")
MAYBE_ZONED = re.compile(rb":\d\d(?:\.\d+)?\[")


class Notes(TypedDict, total=False):
    # The class's bare name. It is only ever compared with those of the reader's own types.
    name: str
    # The fields are as the record held them, so they are put back and not validated again.
    exact: bool
    unset: list[str]
    # The OpenAI SDK keeps this beside a reply's fields.
    request_id: str | None


class Noted(dict[str, Any]):
    """A stored object as plain data, which keeps its notes for a later conversion."""

    notes: Notes


def notes_of(data: object) -> Notes:
    return data.notes if isinstance(data, Noted) else {}


def hide_notes(data: Any) -> Any:
    if class_of(data) is list:
        return [hide_notes(item) for item in data]
    if class_of(data) is not dict:
        return data
    members = {key: hide_notes(item) for key, item in data.items()}
    if not isinstance(members.get(NOTES_KEY), dict):
        return members
    noted = Noted(members)
    noted.notes = noted.pop(NOTES_KEY)
    return noted


def show_notes(data: Any) -> Any:
    if class_of(data) in (list, tuple):
        return [show_notes(item) for item in data]
    if not isinstance(data, Mapping):
        return data
    members = {key: show_notes(item) for key, item in cast("Mapping[str, Any]", data).items()}
    return members | {NOTES_KEY: data.notes} if isinstance(data, Noted) else members


def model_notes(model: Any) -> Notes:
    notes: Notes = {}
    if unset := [name for name in fields_of(model) if name not in model.model_fields_set]:
        notes["unset"] = unset
    if "_request_id" in vars(model) and isinstance(model._request_id, str | None):
        notes["request_id"] = model._request_id
    return notes


def apply_notes(model: Any, notes: Notes) -> None:
    model.model_fields_set.difference_update(notes.get("unset", ()))
    if "request_id" in notes:
        vars(model)["_request_id"] = notes["request_id"]


def models_in(value: Any, data: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each model in a value, with the object that stands for it in the value's JSON."""
    kind, form = class_of(value), class_of(data)
    if form is not list and not issubclass(form, dict):
        return
    if is_root_model(kind):
        yield from models_in(value.root, data)
    elif form is list:
        if issubclass(kind, list | tuple):
            for item, stored in zip(value, data, strict=False):
                yield from models_in(item, stored)
    elif issubclass(kind, dict):
        for item, stored in zip(value.values(), data.values(), strict=False):
            yield from models_in(item, stored)
    elif is_record(kind):
        for name, item in fields_of(value).items():
            yield from models_in(item, data.get(name))
        if is_model(kind):
            yield value, data


def write_time(moment: datetime.datetime | datetime.time) -> str:
    text, zone = moment.isoformat(), moment.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        text += f"[{zone.key}]"
    elif zone is not None and zone.utcoffset(None) is None:
        raise Changed(
            f"a time would lose its zone, a {name_of(type(zone))},",
            "Use zoneinfo.ZoneInfo(name) or a fixed offset.",
        )
    return f"{text}[_fold=1]" if moment.fold else text


def read_zoned_time(kind: Any, text: str) -> object:
    match = _ZONED.fullmatch(text)
    if match is None:
        raise ValueError("Invalid time zone suffix")
    stored = kind.fromisoformat(match[1])
    zone = ZoneInfo(match[2]) if match[2] else stored.tzinfo
    moment = stored.replace(tzinfo=zone, fold=1 if match[3] else 0)
    if kind is datetime.datetime and stored.utcoffset() not in (None, moment.utcoffset()):
        return stored.astimezone(zone)  # The zone's rules have changed since: keep the instant.
    return moment
