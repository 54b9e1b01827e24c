"""Reading one annotation of a decorated function. The others need not be importable."""

import builtins
import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any, Never, NoReturn, get_type_hints

from ...eventlog.errors import GraphError
from ...eventlog.payloads import check_type


def annotated_type(function: Any, annotation: object, what: str) -> Any:
    """None takes any JSON value."""
    if annotation is inspect.Signature.empty:
        return None
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    function = function if inspect.isroutine(function) else inspect.unwrap(type(function).__call__)
    names = getattr(function, "__globals__", {})
    nearby = {k: v for k, v in _defined_beside(function).items() if not hasattr(builtins, k)}
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        hint = get_type_hints(holder, names, nearby | names, include_extras=True)["it"]
    except Exception as error:
        problem = f"the annotation of {what} cannot be read: {error}"
        raise GraphError("invalid_argument", f"{problem}. Define it in its module.") from error
    hint = None if hint in (NoReturn, Never) else hint
    check_type(hint, what)
    return hint


def _defined_beside(function: object) -> dict[str, object]:
    """The classes of the functions and class bodies around its `def`, while those still run."""
    code, frame, found = (
        getattr(function, "__code__", None),
        inspect.currentframe(),
        dict[str, object](),
    )
    while frame is not None and code is not None:
        if any(each is code for each in frame.f_code.co_consts):
            found = {k: v for k, v in frame.f_locals.items() if isinstance(v, type)} | found
            code = frame.f_code
        frame = frame.f_back
    return found
