"""One progress bar for all the videos of all the processes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm

from vsa_backend.models._internal import transformers_of
from vsa_pipelines.generation.ranks import World


class Progress:
    """Each group adds its work to a shared counter, pass by pass, and the first rank shows the sum."""

    def __init__(self, world: World, videos: int, work: int) -> None:
        self._world, self._videos = world, videos
        self._bar = tqdm(
            total=work,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left",
            desc=f"0/{videos:,} videos",
            disable=world.ranks.rank > 0 or videos < 2,
            dynamic_ncols=True,
            smoothing=0,  # decoding makes no pass, so only the mean rate tells the time left
            miniters=1,
        )

    @contextmanager
    def making(self, pipe: Any, work: int, passes: int, each_pass: Callable[[], None]) -> Iterator[None]:
        """Around one video, which counts in full however it ends."""
        left = work

        def advance(*_: object) -> None:
            nonlocal left
            self._add("work", share := min(left, work // (passes + 1)))  # the rest is for decoding
            left -= share
            each_pass()
            self.show()

        with ExitStack() as hooks:
            for transformer in transformers_of(pipe).values():
                hooks.enter_context(transformer.register_forward_hook(advance))
            yield
        self._add("work", left)
        self._add("videos", 1)
        self.show()

    def _add(self, counter: str, amount: int) -> None:
        if self._world.ranks.writes:
            self._world.add(counter, amount)

    def show(self) -> int:
        """Returns the work done so far."""
        done = self._world.add("work")
        if not self._bar.disable:
            self._bar.set_description_str(
                f"{self._world.add('videos'):,}/{self._videos:,} videos", refresh=False
            )
            self._bar.update(done - self._bar.n)
        return done

    def close(self) -> None:
        self._bar.close()
