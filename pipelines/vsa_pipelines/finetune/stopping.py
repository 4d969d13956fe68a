"""SIGTERM, SIGHUP and Ctrl-C, put off until the run can save a checkpoint."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from accelerate import Accelerator

from vsa_pipelines.finetune.parallel import is_sharded


class _Abandoned(Exception):
    pass


def _stopping_signals() -> Iterator[signal.Signals]:
    yield from (signal.SIGTERM, signal.SIGINT)
    # Windows has no SIGHUP, and under nohup the run is meant to outlive its terminal.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        yield signal.SIGHUP


class StopRequest:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._signal = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # no other can be signalled
                for number in _stopping_signals():
                    stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def _note(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._signal = number

    def agreed(self) -> int:
        """The signal that any process has had, or 0. Every process must ask."""
        if self._accelerator.num_processes == 1:
            return self._signal
        return int(
            self._accelerator.gather(torch.tensor([self._signal], device=self._accelerator.device)).max()
        )

    @contextmanager
    def abandoning(self, transformers: Iterable[Any]) -> Iterator[None]:
        """A signal ends the block at its next forward. A sample takes longer than a cluster waits."""

        def check(*_: object) -> None:
            if self.agreed() if is_sharded(self._accelerator) else self._signal:
                raise _Abandoned

        with ExitStack() as stack:
            stack.enter_context(suppress(_Abandoned))
            for transformer in transformers:
                stack.enter_context(transformer.register_forward_pre_hook(check, prepend=True))
            yield


def exit_for(number: int) -> BaseException:
    """What ends the program with the shell's status for that signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
