"""Wrapping a method of one object, where diffusers offers no hook. Its class and other instances stay as they are."""

from collections.abc import Callable
from typing import Any


class _Wrapped:
    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self.owner, self.wrapper, self.was_own = owner, wrapper, name in vars(owner)
        self.__wrapped__ = getattr(owner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.owner, self.__wrapped__, *args, **kwargs)


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls become `wrapper(owner, method, ...)`, in place of any earlier wrapper. A missing method stays missing."""
    unwrap_method(owner, name)
    if getattr(owner, name, None) is not None:
        setattr(owner, name, _Wrapped(owner, name, wrapper))


def unwrap_method(owner: Any, name: str) -> None:
    wrapped = vars(owner).get(name)
    if isinstance(wrapped, _Wrapped):
        if wrapped.was_own:
            setattr(owner, name, wrapped.__wrapped__)
        else:
            delattr(owner, name)
