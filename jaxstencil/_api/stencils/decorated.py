"""What `stencil` and `sweep` make of a kernel: a function of arrays that is compiled once."""

from __future__ import annotations

import abc
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxstencil._api.arguments.convert import as_array_if_data, as_wide_array, is_data, is_ready
from jaxstencil._api.arguments.static import Watch, unwrap_static
from jaxstencil._api.stencils.capture import Captured, capture
from jaxstencil._api.stencils.fields import Parameters, find_fields
from jaxstencil._api.stencils.options import Options


class Decorated(abc.ABC):
    def __init__(self, fun: Callable[..., Any], options: Options):
        if not callable(fun):
            raise TypeError(f"{self._kind} takes a function, got {fun!r}. Options go by keyword.")
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._options, self._watch = fun, options, Watch()
        self._parameters = Parameters.of(fun)
        if unknown := set(options.standard_indexing) - self._parameters.names:
            raise ValueError(
                f"standard_indexing names {sorted(unknown)}, but the kernel's arguments are "
                f"{sorted(self._parameters.names)}."
            )

        def on_arrays(*args: Any) -> Any:
            return self._apply(args, {}, None)[0]

        def on_anything(call: Any) -> Any:
            return self._apply(*unwrap_static(call))

        on_arrays.__name__ = on_anything.__name__ = getattr(fun, "__name__", self._kind)
        self._on_arrays, self._on_anything = jax.jit(on_arrays), jax.jit(on_anything)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # A decorated function has lost its name to this object, so it cannot be pickled itself.
        # Functions in __main__ are left to picklers that send them by value.
        name = getattr(self, "__qualname__", "")
        found = functools.reduce(
            lambda scope, part: getattr(scope, part, None),
            name.split("."),
            sys.modules.get(self.__module__),
        )
        if found is self and self.__module__ != "__main__":
            return name
        return type(self), (self._fun, self._options)

    def __repr__(self) -> str:
        return f"<{self._kind} {getattr(self, '__qualname__', self._fun)}>"

    def _wrapped_call(self, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
        # A tuple of numbers is data in first place, and a group of scalars anywhere else.
        args = [
            as_array_if_data(x, self._parameters.name(i), list if i else (list, tuple, range))
            for i, x in enumerate(args)
        ]
        kwargs = {name: as_array_if_data(x, name) for name, x in kwargs.items()}
        if out is not None:
            # Wide integers pass, since an `out` from `np.empty` may hold anything.
            converted = lambda x: as_wide_array(x, "out") if is_data(x) else x
            out = jax.tree.map(converted, out, is_leaf=is_data)
        return self._watch.wrapped((args, kwargs, out))

    @abc.abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @property
    def _kind(self) -> str:
        return type(self).__name__.lower()

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> tuple[Any, Any]:
        if out is None and not kwargs and all(map(_is_plainly_traced, args)):
            return self._on_arrays(*args), None
        return self._on_anything(self._wrapped_call(args, kwargs, out))

    @abc.abstractmethod
    def _apply(self, args: Any, kwargs: dict[str, Any], out: Any) -> tuple[Any, Any]:
        """Traces the result, and anything else that a call with `out` needs."""

    def _captured(self, args: Any, kwargs: dict[str, Any]) -> Captured:
        fields, replace = find_fields(args, self._parameters, self._options.standard_indexing)
        # With jit disabled, NumPy arrays arrive as they are.
        fields = [dataclasses.replace(f, array=jax.numpy.asarray(f.array)) for f in fields]
        call = lambda fun, windows: fun(*replace(windows), **kwargs)
        return capture(self._fun, call, fields, self._options)


def _is_plainly_traced(argument: Any) -> bool:
    return is_ready(argument) or isinstance(argument, float)
