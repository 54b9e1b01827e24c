"""All that is known about one `type=`: how to read it, and its JSON Schema."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import msgspec

from .annotations import TypeCache, adapter_for, mentions_model, unwrapped
from .building import Builders, Unreadable, build_custom
from .notes import MAYBE_ZONED, STORED_NOTES_KEY, hide_notes
from .parts import Misfit, is_model, is_subclass, misfit_from


class Reader:
    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._decode = _library_decoder(kind)
        # Why nothing can be read as this type, if so.
        self.problem: str | None = None
        builders = Builders()
        self._build = builders.of(kind)
        try:
            builders.needed(kind)
        except Unreadable as error:
            # Around a model, pydantic reads more types than are known here, such as a deque.
            if self._decode is None or not mentions_model(kind):
                self.problem = str(error)
        else:
            is_misread = builders.has_met_what_pydantic_misreads and mentions_model(kind)
            if is_misread or builders.has_met_iterable:
                self._decode = None
        if is_model(bare := unwrapped(kind)) and not hasattr(bare, "__pydantic_fields__"):
            self.problem = "BaseModel has no fields. Name the model's own class"
        # Whether notes may change what is read.
        self.has_records = builders.has_met_record

    def read(self, payload: bytes) -> Any:
        """Raises `Misfit`."""
        try:
            if STORED_NOTES_KEY in payload:
                return self._build(hide_notes(msgspec.json.decode(payload)))
            if self._decode is not None:
                try:
                    return self._decode(payload)
                except ValueError:
                    if not MAYBE_ZONED.search(payload):
                        raise
            return self._build(msgspec.json.decode(payload))
        except (Misfit, RecursionError):
            raise
        except Exception as error:  # A validator may raise anything.
            raise misfit_from(error) from error

    @cached_property
    def schema(self) -> bytes | None:
        if self.problem is None:
            for make in (_msgspec_schema, _pydantic_schema):
                try:
                    return msgspec.json.encode(make(self._kind))
                except Exception:  # Each library has its own errors, and runs the type's hooks.
                    continue
        return None


reader_for = TypeCache(Reader)


def _library_decoder(kind: Any) -> Callable[[bytes], Any] | None:
    try:
        if mentions_model(kind):
            return partial(adapter_for(kind).validate_json, by_alias=True, by_name=True)
        return msgspec.json.Decoder(kind, dec_hook=build_custom).decode
    except (TypeError, NameError):
        return None


def _msgspec_schema(kind: Any) -> object:
    return msgspec.json.schema(kind, schema_hook=_custom_schema)


def _custom_schema(kind: Any) -> dict[str, Any]:
    if is_subclass(kind, "pathlib", "PurePath"):
        return {"type": "string"}
    if is_subclass(kind, "numpy", "generic"):
        return msgspec.json.schema(kind(0).item().__class__)
    raise NotImplementedError


def _pydantic_schema(kind: Any) -> object:
    return adapter_for(kind).json_schema()
