"""Bringing frames to the host while Wan's decoder is still making the later ones."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from diffusers.video_processor import VideoProcessor
from PIL import Image
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from vsa_pipelines.video import Frames, as_bytes, check_finite

Around = Callable[[], AbstractContextManager[None]]

_EARLY_COPY = "_vsa_early_copy"  # the VAE's attribute
_CHUNK = 4  # frames that are converted at a time, when the whole video is there already
_IN_FLIGHT = 3  # chunks that may wait on the GPU. With these queued it never idles.


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another attribute or method for a while."""
    was_own, earlier = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, earlier)
        else:
            delattr(owner, name)


@contextmanager
def _sending(receive: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """Yields `send`, whose tensors reach `receive` in order, in another thread, once the GPU has made them.

    That thread has a stream of its own, so its copies run beside the decoder's kernels. Its errors are raised here.
    """
    pending: deque[Future[None]] = deque()

    def receive_when(made: torch.cuda.Event, *tensors: Tensor) -> None:
        made.synchronize()
        with torch.cuda.stream(torch.cuda.Stream(tensors[0].device)):
            receive(*tensors)

    def send(*tensors: Tensor) -> None:
        if len(pending) == _IN_FLIGHT:
            pending.popleft().result()
        if tensors[0].is_cuda:
            made = torch.cuda.Event(blocking=True)
            made.record(torch.cuda.current_stream(tensors[0].device))
            pending.append(thread.submit(receive_when, made, *tensors))
        else:
            pending.append(thread.submit(receive, *(tensor.cpu() for tensor in tensors)))

    with ThreadPoolExecutor(max_workers=1) as thread:
        yield send
        for future in pending:
            future.result()


@contextmanager
def _following(vae: Any, on_chunk: Callable[[Tensor], None]) -> Iterator[None]:
    """Call `on_chunk` with each part of the video as `vae.decode` will return it. Tiles are not passed on."""

    def hook(decoder: Any, args: Any, chunk: Tensor) -> None:
        if not vae.use_tiling:
            on_chunk(unpatchify(chunk, vae.config.patch_size or 1).clamp(-1, 1))

    with vae.decoder.register_forward_hook(hook):
        yield


class _HostVideo:
    """What `postprocess_video` returns for "np" or "pil", filled in chunk by chunk."""

    def __init__(self, processor: Any, output_type: str, videos: int, frames: int) -> None:
        self._processor, self._output_type, self._frames = processor, output_type, frames
        self._filled = 0
        self.output: Any = [[] for _ in range(videos)]

    @contextmanager
    def filling(self) -> Iterator[Callable[[Tensor], None]]:
        with _sending(self._add_images if self._output_type == "pil" else self._add_floats) as send:
            yield lambda chunk: send(self._converted(chunk))

    def _converted(self, chunk: Tensor) -> Tensor:
        frames = VideoProcessor.postprocess_video(self._processor, chunk, "pt").movedim(2, -1)
        return (as_bytes(frames) if self._output_type == "pil" else frames.float()).contiguous()

    def _add_images(self, chunk: Tensor) -> None:
        for images, frames in zip(self.output, chunk.cpu().numpy(), strict=True):
            images.extend(map(Image.fromarray, frames))

    def _add_floats(self, chunk: Tensor) -> None:
        if not self._filled:
            self.output = np.empty((len(chunk), self._frames, *chunk.shape[2:]), np.float32)
        for video, frames in zip(self.output, chunk, strict=True):
            torch.from_numpy(video[self._filled : self._filled + len(frames)]).copy_(frames)
        self._filled += chunk.shape[1]


class EarlyCopy:
    """Makes a pipeline's "np" or "pil" output while its VAE decodes, and gives it to `postprocess_video`.

    The VAE is not told which output the caller wants, so this expects the same as last time, and at first "np".
    A wrong guess costs only time.
    """

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.expected: str | None = "np"
        self._copies = WeakIdKeyDictionary()  # each lasts only as long as its video

    def __reduce__(self) -> tuple[Any, ...]:
        """For pickle and deepcopy, which leave the copies behind."""
        return EarlyCopy, (None,), {"_processor": self._processor, "expected": self.expected}

    @classmethod
    def attach(cls, pipe: Any) -> "EarlyCopy":
        """A processor that is not diffusers' own is left alone, and then nothing is copied early."""
        processor: Any = getattr(pipe, "video_processor", None)
        early_copy = cls(processor)
        if type(processor) is VideoProcessor and "postprocess_video" not in vars(processor):
            processor.postprocess_video = early_copy.postprocess_video
        else:
            early_copy._processor = early_copy.expected = None
        setattr(pipe.vae, _EARLY_COPY, early_copy)
        return early_copy

    @staticmethod
    def detach(vae: Any) -> None:
        if processor := vars(vae).pop(_EARLY_COPY)._processor:
            del processor.postprocess_video

    def during(self, decode: Callable[[], Tensor], vae: Any, latents: Tensor) -> Tensor:
        """Returns `decode()`. If nobody asks for its copy, the next decode makes none."""
        output_type, self.expected = self.expected, None
        if output_type is None or vae.use_tiling:
            return decode()
        frames = 1 + (latents.shape[2] - 1) * 2 ** sum(vae.config.temperal_downsample)
        copy = _HostVideo(self._processor, output_type, len(latents), frames)
        # In inference mode a tensor has no version, which is what tells whether it was changed afterwards.
        with torch.inference_mode(False), torch.no_grad(), copy.filling() as add, _following(vae, add):
            video = decode()
        self._copies[video] = (output_type, video._version), copy.output
        return video

    def postprocess_video(self, video: Tensor, output_type: str = "np", **options: Any) -> Any:
        is_ours = output_type in ("np", "pil") and not options and video.shape[1] == 3
        self.expected = output_type if is_ours else None
        made_for, output = self._copies.pop(video, (None, None))
        if not is_ours:
            return VideoProcessor.postprocess_video(self._processor, video, output_type, **options)
        if made_for is not None and made_for == (output_type, video._version):
            return output
        copy = _HostVideo(self._processor, output_type, len(video), video.shape[2])
        with copy.filling() as add:
            for chunk in video.split(_CHUNK, dim=2):
                add(chunk)
        return copy.output


@contextmanager
def streaming(vae: Any, on_frames: Callable[[Frames], None], around: Around = nullcontext) -> Iterator[None]:
    """Have Wan's VAE, fused or not, hand each frame of its one video to `on_frames` as soon as it is made.

    The frames are what `as_frames` makes of the pipeline's "pt" output. They come in chunks, from another thread,
    and all before `vae.decode` returns. In tiles they come at the end. Decoding runs inside `around()`.
    """
    unstreamed = vae.decode

    def decode(latents: Tensor, **options: Any) -> Any:
        with around():
            return _streamed(vae, partial(unstreamed, **options), latents, on_frames)

    with ExitStack() as stack:
        if early_copy := vars(vae).get(_EARLY_COPY):
            stack.enter_context(replaced(early_copy, "expected", None))
        stack.enter_context(replaced(vae, "decode", decode))
        yield


def _streamed(vae: Any, decode: Any, latents: Tensor, on_frames: Callable[[Frames], None]) -> Any:
    if len(latents) != 1:
        raise ValueError(f"frames can be streamed from one video at a time, got {len(latents)}")
    handed: list[Frames] = []

    def receive(pixels: Tensor, is_finite: Tensor) -> None:
        check_finite(bool(is_finite))
        handed.append(pixels.cpu().numpy())
        on_frames(handed[-1])

    with _sending(receive) as send, _following(vae, lambda chunk: send(*_pixels(chunk))):
        result = decode(latents)
    video, early = result[0], sum(map(len, handed))
    # After running out of memory, `decode` began again in tiles, which give slightly different frames.
    # Those that are gone cannot be taken back, so the video gets them too.
    if early and not np.array_equal(handed[0][:1], _pixels(video[:, :, :1])[0].cpu()):
        video[0, :, :early] = torch.from_numpy(np.concatenate(handed)).movedim(-1, 0) / 127.5 - 1
    with _sending(receive) as send:
        for start in range(early, video.shape[2], _CHUNK):
            send(*_pixels(video[:, :, start : start + _CHUNK]))
    return result


def _pixels(chunk: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of a decoded chunk, and whether it is finite, without waiting for the GPU."""
    frames = VideoProcessor.denormalize(chunk[0]).movedim(0, -1)
    return as_bytes(frames).contiguous(), frames.isfinite().all()
