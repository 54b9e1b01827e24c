"""Builds collections, times, choices and unions, given the functions that build their parts."""

import enum
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import repeat
from typing import Annotated, Any, get_args, get_origin

import msgspec

from .annotations import (
    unwrapped,
)
from .notes import notes_of, read_zoned_time
from .parts import (
    Misfit,
    class_of,
    fields_of,
    is_record,
    misfit_from,
    without_arguments,
)
from .writing import stored_form

Build = Callable[[Any], Any]

# By union and data, within the outermost union. The data is kept, so that its id stays its own.
_built = ContextVar[dict[tuple[int, int], tuple[object, object]] | None]("built", default=None)


class Refusal:
    """Stands for a type that cannot be read, which does no harm while no data is there for it."""

    def __init__(self, problem: str) -> None:
        self.problem = problem

    def __call__(self, data: object) -> None:
        if data is not None:
            raise Misfit(self.problem)


def name_in_notes(kind: Any) -> str | None:
    kind = unwrapped(kind)
    if get_origin(kind) is Annotated:
        return name_in_notes(get_args(kind)[0])
    return getattr(without_arguments(get_origin(kind) or kind), "__name__", None)


def expect(form: Any, data: Any) -> Any:
    if not isinstance(data, form):
        raise Misfit(f"Expected `{'array' if form is list else 'object'}`")
    return data


def build_part(build: Build, data: Any, place: str | int) -> Any:
    try:
        return build(data)
    except Misfit as misfit:
        raise misfit.at(place) from misfit.__cause__
    except RecursionError:
        raise
    except Exception as error:  # A validator may raise anything.
        raise misfit_from(error).at(place) from error


def _parts(builds: Iterable[Build], data: Any) -> list[Any]:
    pairs = zip(builds, expect(list, data), strict=False)
    return [build_part(build, item, place) for place, (build, item) in enumerate(pairs)]


def build_collection(kind: Any, build: Build, data: Any) -> object:
    return kind(_parts(repeat(build), data))


def build_row(builds: list[Build], data: Any) -> object:
    if len(expect(list, data)) != len(builds):
        raise Misfit(f"Expected `array` of length {len(builds)}")
    return tuple(_parts(builds, data))


def build_mapping(build_key: Build, build: Build, data: Any) -> object:
    def key_from(text: str) -> object:
        try:
            return build_part(build_key, text, text)
        except Misfit as misfit:
            try:
                return build_key(msgspec.json.decode(text))
            except msgspec.DecodeError:
                raise misfit from None

    return {key_from(key): build_part(build, item, key) for key, item in expect(dict, data).items()}


def build_time(kind: Any, data: Any) -> object:
    if isinstance(data, str) and data.endswith("]"):
        return read_zoned_time(kind, data)
    return msgspec.convert(data, kind)


def build_choice(choices: Iterable[Any], kind: Any, data: Any) -> object:
    for choice in choices:
        stored = stored_form(choice) if isinstance(choice, enum.Enum) else choice
        if stored == data and isinstance(stored, bool) == isinstance(data, bool):
            return choice
    if kind is None or isinstance(data, bool):
        raise Misfit(f"Invalid value {data!r}")
    return kind(data)  # Flags that are combined, or whatever `_missing_` takes.


def build_best_fit(members: list[tuple[str | None, Build]], data: Any) -> object:
    """Each member builds the parts below it, so in a tree they would be built 2^depth times."""
    built = _built.get()
    if built is None:
        token = _built.set({})
        try:
            return _best_fit(members, data)
        finally:
            _built.reset(token)
    key = id(members), id(data)
    if key not in built:
        try:
            built[key] = data, _best_fit(members, data)
        except Misfit as misfit:
            built[key] = data, misfit
    outcome = built[key][1]
    if isinstance(outcome, Misfit):
        fresh = Misfit(outcome.problem)
        fresh.path = list(outcome.path)
        raise fresh
    return outcome


def _best_fit(members: list[tuple[str | None, Build]], data: Any) -> object:
    """The member that the notes name, or else the one that changes the data least."""
    name = notes_of(data).get("name")
    builds = [build for each, build in members if name and each == name]
    fits: list[Any] = []
    misfits: list[Misfit] = []
    for build in builds or [build for _, build in members if not isinstance(build, Refusal)]:
        try:
            fits.append(build_part(build, data, 0))
        except Misfit as misfit:
            misfit.path.pop()
            misfits.append(misfit)
    if not fits:
        raise max(misfits, key=lambda misfit: len(misfit.path))
    distances = [_distance(fit, data) for fit in fits]
    best, *others = [f for f, each in zip(fits, distances, strict=True) if each == min(distances)]
    for other in others:
        if is_record(class_of(best)) and class_of(other) is not class_of(best):
            raise Misfit(
                f"it fits both {class_of(best).__name__} and {class_of(other).__name__}, "
                "which need a Literal field to tell them apart"
            )
    return best


def _distance(value: Any, data: Any) -> tuple[int, int, int]:
    """Whether it is another class than the notes name, the keys dropped, and the parts made up."""
    kind, name = class_of(value), notes_of(data).get("name")
    is_other = name is not None and name != name_in_notes(kind)
    if not issubclass(class_of(data), dict) or not (is_record(kind) or kind is dict):
        return is_other, 0, kind is not class_of(data)
    stored = set[str](data)
    names = getattr(kind, "__struct_encode_fields__", None)
    held = set[str](value if kind is dict else names or fields_of(value))
    return is_other, len(stored - held), 2 * len(held - stored) + (kind is dict)
