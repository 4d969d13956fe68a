"""Compiling kernels in background threads, before their first launch.

In a rehearsal the launchers run on meta tensors, which have shapes and strides but no memory. `launch` then only
notes its arguments, and those are all that Triton needs to compile the very kernels that a real call will use.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
import triton

logger = logging.getLogger("vsa_backend")

MOST_THREADS = 8  # Triton's front end holds the GIL, so more gain little
_FAILED = "Compiling ahead failed. The kernel's first launch will compile it again, and raise any error."


class Launch(NamedTuple):
    kernel: triton.JITFunction
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class Rehearsal(NamedTuple):
    device: torch.device  # that the meta tensors stand for
    launches: list[Launch]


current_rehearsal: ContextVar[Rehearsal] = ContextVar("current_rehearsal")
# By a kernel's function, the latest thread that was given it. Like Triton's own cache, this is one for the process.
_compilers: dict[Callable[..., Any], threading.Thread] = {}


@contextmanager
def rehearsing(device: torch.device) -> Iterator[list[Launch]]:
    """Collects the launches that this thread makes on meta tensors."""
    rehearsal = Rehearsal(device, [])
    token = current_rehearsal.set(rehearsal)
    try:
        yield rehearsal.launches
    finally:
        current_rehearsal.reset(token)


@contextmanager
def compiling_ahead(device: torch.device) -> Iterator[None]:
    """What is launched on meta tensors inside is then compiled for `device`, in the background."""
    with rehearsing(device) as launches:
        yield
    if device.type == "cuda" and device.index is None:  # each thread has a current device of its own
        device = torch.device("cuda", torch.cuda.current_device())
    arguments = launches, device, set(_compilers.values())
    thread = threading.Thread(target=_compile, args=arguments, name="vsa-compile", daemon=False)
    thread.start()
    _compilers.update((launch.kernel.fn, thread) for launch in launches)


def wait_for(kernel: triton.JITFunction) -> None:
    """Until the background is done with this kernel, which would otherwise be compiled twice."""
    if (thread := _compilers.get(kernel.fn)) is not None:
        thread.join()


def _compile(launches: list[Launch], device: torch.device, earlier: set[threading.Thread]) -> None:
    """One thread goes through the launches in order: in Triton 3.6 a kernel's key on disk depends on that order."""
    if hasattr(signal, "pthread_sigmask"):
        # ptxas inherits this. If Ctrl-C ended it, Triton would print the kernel's whole PTX.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    for thread in earlier:
        thread.join()
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with triton.AsyncCompileMode(_Workers()):
            for kernel, args, keywords in launches:
                kernel.run(*args, grid=None, warmup=True, **keywords)
    except Exception:
        logger.debug(_FAILED, exc_info=True)


class _Workers(Executor):
    """Runs Triton's compilations, and builds each kernel's launcher, which in Triton 3.6 takes a C compiler.

    When the program ends, a `ThreadPoolExecutor` would work off its whole queue, and a daemon thread could crash
    inside LLVM. These threads finish the kernel in hand, and start no other.
    """

    def __init__(self) -> None:
        self._turns = threading.Semaphore(min(os.cpu_count() or 1, MOST_THREADS))

    def submit(self, compile_kernel: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        work = partial(compile_kernel, *args, **keywords)
        threading.Thread(target=lambda: future.set_result(self._compiled(work)), name="vsa-compile").start()
        return future

    def _compiled(self, compile_kernel: Callable[[], Any]) -> Any:
        """Triton takes None for a kernel that is yet to be compiled. An exception would stay in its cache."""
        try:
            with self._turns:
                if not threading.main_thread().is_alive():
                    return None
                kernel = compile_kernel()
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        except Exception:
            logger.debug(_FAILED, exc_info=True)
            return None
        return kernel
