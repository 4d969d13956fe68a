"""Warnings from code that runs in every layer and step."""

import warnings

import torch


class Notices:
    """Gives each warning once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        """Compiled code gives none, as that would break its graph."""
        if not torch.compiler.is_compiling() and message not in self._said:
            self._said.add(message)
            warnings.warn(message, category, stacklevel=2)

    def warn_even_if_compiled(self, message: str) -> None:
        """For a warning that a user must not miss. Compiled code gives it while it is traced."""
        if torch.compiler.is_compiling():
            _warn_while_tracing(message)
        else:
            self.warn(message)


@torch.compiler.assume_constant_result
def _warn_while_tracing(message: str) -> None:
    warnings.warn(message, stacklevel=1)
