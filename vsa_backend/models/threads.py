"""What each thread is doing with one transformer. Two pipelines may share it, in two threads."""

import threading
from dataclasses import dataclass

from vsa_backend.models.processor import ForwardSettings


@dataclass
class Running:
    step: int | None = None  # None outside a pipeline's loop, as is `dense_step`
    dense_step: bool | None = None
    forward: ForwardSettings | None = None  # for `InterceptingProcessor`, during a forward


class PerThread(threading.local):
    """The values are on a plain object, since torch.compile loses what is written to a `threading.local` itself."""

    def __init__(self) -> None:
        self.running = Running()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PerThread, ()
