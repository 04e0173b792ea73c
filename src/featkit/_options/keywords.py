"""Decorators for the keywords of public functions.

`also_takes` lets many functions share keywords that are declared once. `explains_type_errors`
turns a failure deep inside featkit into an error that names the argument of the wrong type.
"""

import functools
import inspect
import numbers
import os
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any, TypeVar, cast

from featkit._errors import FeatkitError, UsageError, declare_keywords
from featkit._options.declare import Options

F = TypeVar("F", bound=Callable[..., Any])

# What Python or NumPy raises when a value of the wrong type is used.
_SYMPTOMS = TypeError, ValueError, AttributeError, OverflowError, KeyError

# For each annotation that is checked: the class that a value must have, and its description.
_CHECKED_TYPES: dict[object, tuple[Any, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (numbers.Integral, "True or False"),
    str: (str, "text"),
    bytes: (bytes, "bytes"),
    os.PathLike: (os.PathLike, "a path"),
    types.NoneType: (types.NoneType, "None"),
    Mapping: (Mapping, "a mapping"),
    Callable: (Callable, "a function"),
}


def also_takes(*sources: Callable[..., Any], without: Collection[str] = ()) -> Callable[[F], F]:
    """Declare that a function's `**flags` stand for the keywords of these classes or functions.

    `help()` then lists those keywords, and any other is a TypeError, as if they had been written
    out. If the last source takes `**options` itself, other keywords are left for it to check.
    The function also `explains_type_errors`.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *parameters, flags_parameter = signature.parameters.values()
        shared = [parameter for source in sources for parameter in _parameters_of(source)]
        parameters += [x for x in shared if x.kind is x.KEYWORD_ONLY and x.name not in without]
        known = {parameter.name for parameter in parameters}
        takes_any_keyword = shared[-1].kind is Parameter.VAR_KEYWORD
        if takes_any_keyword:
            parameters.append(flags_parameter)

        @functools.wraps(function)
        def checked(*arguments: Any, **flags: Any) -> Any:
            if not takes_any_keyword and (unknown := flags.keys() - known):
                name = unknown.pop()
                raise TypeError(
                    f"{function.__name__}() got an unexpected keyword argument '{name}'"
                )
            return function(*arguments, **flags)

        vars(checked)["__signature__"] = signature.replace(parameters=parameters)
        return explains_type_errors(cast(F, checked))

    return decorate


def _parameters_of(source: Callable[..., Any]) -> Iterable[Parameter]:
    if isinstance(source, type) and issubclass(source, Options):  # Its __init__ takes **values.
        return [
            Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
            for name, field in source.fields().items()
        ]
    return inspect.signature(source).parameters.values()


def explains_type_errors(function: F) -> F:
    """If the function fails with one of Python's own errors, name any argument of the wrong type.

    So `jobs="many"` gives "jobs must be a whole number or None", and not a TypeError from the
    thread pool. Arguments are compared with their annotations only after a failure. A call that
    works therefore costs nothing more, and is never refused.
    """
    declare_keywords(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except _SYMPTOMS as error:
            if not isinstance(error, FeatkitError):
                _check_types(function, arguments, keywords)
            raise

    @functools.wraps(function)
    def generate(*arguments: Any, **keywords: Any) -> Any:
        try:
            yield from function(*arguments, **keywords)
        except _SYMPTOMS as error:
            if not isinstance(error, FeatkitError):
                _check_types(function, arguments, keywords)
            raise

    return cast(F, generate if inspect.isgeneratorfunction(function) else call)


def _check_types(
    function: Callable[..., Any], arguments: Sequence[object], keywords: Mapping[str, object]
) -> None:
    """Raise a UsageError for the first argument that does not fit its annotation."""
    signature = inspect.signature(function)
    try:
        given = signature.bind(*arguments, **keywords).arguments
    except TypeError:  # Python's own error says which argument is missing or unknown.
        return
    for name, value in given.items():
        if expected := _expected_instead(value, signature.parameters[name].annotation):
            raise UsageError(f"{name} must be {expected}, not {value!r:.60}") from None


def _expected_instead(value: object, annotation: object) -> str:
    """Describe what `value` should be. The result is "" if it fits, or if that cannot be told."""
    outer_type = typing.get_origin(annotation) or annotation
    inner_types = typing.get_args(annotation)
    if outer_type in (types.UnionType, typing.Union):
        alternatives = [_expected_instead(value, member) for member in inner_types]
        return " or ".join(dict.fromkeys(alternatives)) if all(alternatives) else ""
    if outer_type is Sequence:  # It follows its item in a union: "a path or a list of such".
        fits = isinstance(value, list | tuple) and not any(
            _expected_instead(item, *inner_types) for item in value
        )
        return "" if fits else "a list of such"
    if outer_type is Mapping and isinstance(value, Mapping):
        key_type, item_type = inner_types
        for key, item in value.items():
            if expected := _expected_instead(key, key_type) or _expected_instead(item, item_type):
                return f"a mapping of {expected}"
        return ""
    if outer_type in (str, Any) and isinstance(value, str) and "\0" in value:
        return "text with no NUL in it"
    required_class, description = _CHECKED_TYPES.get(outer_type, (object, ""))
    return "" if isinstance(value, required_class) else description
