"""`--decode`: Wan's decoder in 16 bits, with one kernel between each convolution and the next.

diffusers still loops over the latent frames, tiles and slices, and only the decoder's forward is replaced.
Activations are [frames, height, width, channels], the layout of cuDNN's fast convolutions.
The VAE's own weights stay as they are: each decode makes its copies, and drops them.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from vsa_backend._internal import fused
from vsa_backend.models._internal import DECODE_METHOD
from vsa_pipelines.speedups.fused_linears import has_own_forward
from vsa_pipelines.speedups.host_frames import EarlyCopy, replaced
from vsa_pipelines.speedups.speedup import Speedup, Target

_KNOWN_LAYERS = (
    wan.WanDecoder3d, wan.WanMidBlock, wan.WanUpBlock, wan.WanResidualUpBlock, wan.WanResidualBlock,
    wan.WanAttentionBlock, wan.WanResample, wan.WanUpsample, wan.DupUp3D, wan.WanCausalConv3d, wan.WanRMS_norm,
    nn.Conv2d, nn.SiLU, nn.Dropout, nn.Identity, nn.ModuleList, nn.Sequential,
)  # fmt: skip
_PAST = 2  # the earlier frames that a causal convolution reads
_ALIGNMENT = 8  # channels. cuDNN's tensor-core kernels need a multiple.


class Decode(Speedup):
    values, off = ("fast", "native"), "native"

    def obstacle(self, target: Target) -> str | None:
        vae = target.parts.get("vae")
        if type(vae) is not wan.AutoencoderKLWan:
            return "it is for Wan's VAE alone"
        if target.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
            return "this GPU has no bf16"
        return obstacle(vae)

    def apply(self, pipe: Any, target: Target) -> None:
        fuse_decoder(pipe)
        pipe.vae._vsa_speedups = {"decode": self}  # a pipeline with other transformers may share the VAE

    def remove(self, pipe: Any) -> None:
        unfuse_decoder(pipe)
        vars(pipe.vae).pop("_vsa_speedups", None)


def obstacle(vae: Any) -> str | None:
    """Why this VAE's decoder cannot be fused as it is now, or None if it can."""
    if DECODE_METHOD in vars(vae) and not _is_fused(vae):
        return "other code has replaced the VAE's decoding"
    for name, layer in vae.decoder.named_modules(prefix="decoder"):
        if type(layer) not in _KNOWN_LAYERS:
            return f"the VAE's {name} is a {type(layer).__name__}, which it does not know"
        skips_hooks = layer is not vae.decoder and (layer._forward_hooks or layer._forward_pre_hooks)
        if has_own_forward(layer) or skips_hooks:
            return f"the VAE's {name} has hooks, as offloading layer by layer sets"
        if any(type(weight) is not nn.Parameter for weight in layer.parameters(recurse=False)):
            return f"the VAE's {name} is quantised or sharded"
        if getattr(layer, "padding_mode", "zeros") != "zeros":
            return f"the VAE's {name} does not pad with zeros"
        if isinstance(layer, nn.Dropout) and layer.training and layer.p:
            return "the VAE is training, with dropout"
    return None


def fuse_decoder(pipe: Any) -> None:
    """Fuse the decoder of a pipeline without an `obstacle`, and copy its frames to the host while it decodes."""
    unfuse_decoder(pipe)
    setattr(pipe.vae, DECODE_METHOD, partial(_fused_decode, pipe.vae, EarlyCopy.attach(pipe)))


def unfuse_decoder(pipe: Any) -> None:
    if _is_fused(pipe.vae):
        delattr(pipe.vae, DECODE_METHOD)
        EarlyCopy.detach(pipe.vae)


def _is_fused(vae: Any) -> bool:
    return getattr(vars(vae).get(DECODE_METHOD), "func", None) is _fused_decode


@torch.compiler.disable
def _fused_decode(vae: Any, early_copy: EarlyCopy, latents: Tensor, return_dict: bool = True) -> Any:
    decode = partial(getattr(type(vae), DECODE_METHOD), vae, latents)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (latents, *vae.parameters())):
        return decode(return_dict)
    if reason := obstacle(vae):
        warnings.warn(f"decoding without the fused decoder: {reason}.", stacklevel=1)
        return decode(return_dict)
    start = partial(_Decoding, vae.decoder, _prepared_weights(vae.decoder), remembers=latents.shape[2] > 1)
    with replaced(vae.decoder, "forward", partial(_forward, start)):
        video = early_copy.during(lambda: decode().sample, vae, latents)
    return wan.DecoderOutput(sample=video) if return_dict else (video,)


@dataclass(frozen=True)
class _Weights:
    dtype: torch.dtype  # of the activations and the filters
    filters: dict[nn.Module, Tensor]
    vectors: dict[nn.Module, Tensor]  # each convolution's bias and each norm's gamma, in fp32 or wider


def _prepared_weights(decoder: Any) -> _Weights:
    """fp32 is narrowed to bf16. Any other type is the user's choice, and stays."""
    own = decoder.conv_in.weight.dtype
    dtype = torch.bfloat16 if own == torch.float32 else own
    wide = torch.promote_types(own, torch.float32)
    filters, vectors = {}, {}
    for layer in decoder.modules():
        if isinstance(layer, wan.WanRMS_norm):
            vectors[layer] = layer.gamma.flatten().to(wide)
        elif isinstance(layer, nn.Conv2d | nn.Conv3d):
            assert layer.bias is not None
            vectors[layer] = layer.bias.to(wide)
            weight: Tensor = layer.weight
            if layer is decoder.conv_out:
                weight = _by_frame_offset(weight)
            elif layer.kernel_size == (3, 3):  # only the upsamplers have these
                weight = _by_corner(weight.to(wide))
            layout = torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
            filters[layer] = weight.to(dtype).contiguous(memory_format=layout)
    return _Weights(dtype, filters, vectors)


def _by_corner(weight: Tensor) -> Tensor:
    """From a 3x3 filter for a doubled image, four 2x2 filters for the image itself, which take 4/9 of the work.

    Each makes one corner of the 2x2 pixels that a pixel becomes. Taps that fall on copies of one pixel are added.
    """
    for axis in (-2, -1):
        before, centre, after = weight.split(1, axis)
        halves = torch.cat([before, centre + after], axis), torch.cat([before + centre, after], axis)
        weight = torch.stack(halves, -5)
    return weight.flatten(0, 2)


def _by_frame_offset(weight: Tensor) -> Tensor:
    """A 3D filter as three 2D ones. With so few output channels, three cost the tensor cores no more than one."""
    flat = weight.movedim(2, 0).flatten(0, 1)
    return F.pad(flat, (0, 0, 0, 0, 0, 0, 0, -len(flat) % _ALIGNMENT))


def _forward(
    start: Callable[[], "_Decoding"],
    x: Tensor,
    feat_cache: list[Any],
    feat_idx: Any,
    first_chunk: bool = False,
) -> Tensor:
    """As `WanDecoder3d.forward`. diffusers empties `feat_cache` after each video and tile, so our state lives there."""
    if first_chunk:
        feat_cache[0] = [start() for _ in x]
    with torch.autocast(x.device.type, enabled=False):
        videos = zip(feat_cache[0], x.movedim(1, -1), strict=True)
        frames = [decoding.advance(latent, first_chunk) for decoding, latent in videos]
    return torch.stack([video.movedim(-1, 0) for video in frames]).to(x.dtype).contiguous()


@dataclass
class _Sum:
    """A convolution's output. Its bias and residual are added later, by the pass that next reads it."""

    x: Tensor
    bias: Tensor
    residual: Tensor | None = None

    def add_up(self, gamma: Tensor | None = None, activated: Tensor | None = None) -> Tensor:
        """In place, so only once."""
        fused.add_norm_silu(self.x, self.bias, self.residual, total=self.x, gamma=gamma, activated=activated)
        self.residual = None  # frees its memory
        return self.x


class _Decoding:
    """Of one video, or one tile of it. Remembers the frames that each causal convolution will read again."""

    def __init__(self, decoder: Any, weights: _Weights, remembers: bool) -> None:
        """`remembers` is false for a video of one frame, where the unread copies would be most of the memory."""
        self._decoder, self._filters, self._vectors = decoder, weights.filters, weights.vectors
        self._dtype, self._remembers = weights.dtype, remembers
        self._past: dict[nn.Module, Tensor] = {}

    def advance(self, latent: Tensor, is_first: bool) -> Tensor:
        """The frames of the next latent frame."""
        decoder, middle = self._decoder, self._decoder.mid_block
        latent = latent.to(self._dtype)
        window = _window_for(latent)
        window[_PAST:] = latent
        state = _Sum(self._causal(decoder.conv_in, window), self._vectors[decoder.conv_in])
        state = self._residual_block(middle.resnets[0], state)
        for attention, block in zip(middle.attentions, middle.resnets[1:], strict=True):
            state = self._residual_block(block, self._attention(attention, state))
        for stage in decoder.up_blocks:
            shortcut = getattr(stage, "avg_shortcut", None)  # Wan 2.2's
            skipped = None if shortcut is None else state.x  # the first block adds it up in place
            for block in stage.resnets:
                state = self._residual_block(block, state)
            if skipped is not None:
                state = self._upsample(stage.upsampler, state, is_first)
                state.residual = _spread(shortcut, skipped, is_first)
            elif getattr(stage, "upsamplers", None):
                state = self._upsample(stage.upsamplers[0], state, is_first)
        return self._colours(decoder.norm_out, decoder.conv_out, state)

    def _residual_block(self, block: Any, state: _Sum) -> _Sum:
        window = _window_for(state.x)
        x = state.add_up(self._vectors[block.norm1], window[_PAST:])
        hidden = self._causal(block.conv1, window)
        del window  # so that the next one can take its memory
        window = _window_for(hidden)
        bias, gamma = self._vectors[block.conv1], self._vectors[block.norm2]
        fused.add_norm_silu(hidden, bias, gamma=gamma, activated=window[_PAST:])
        del hidden
        if block.in_dim != block.out_dim:
            x = self._linear(block.conv_shortcut, x)
        return _Sum(self._causal(block.conv2, window), self._vectors[block.conv2], x)

    def _attention(self, block: Any, state: _Sum) -> _Sum:
        """One head, within each frame."""
        x, gamma = state.add_up(), self._vectors[block.norm]
        normed = F.normalize(x.to(gamma.dtype), dim=-1) * (block.norm.scale * gamma)
        q, k, v = self._linear(block.to_qkv, normed.to(x.dtype)).flatten(1, 2)[:, None].chunk(3, -1)
        attended = F.scaled_dot_product_attention(q, k, v).reshape(x.shape)
        return _Sum(F.linear(attended, self._filters[block.proj].flatten(1)), self._vectors[block.proj], x)

    def _upsample(self, block: Any, state: _Sum, is_first: bool) -> _Sum:
        x = state.add_up()
        if block.mode == "upsample3d" and not is_first:  # a video's first frame stays one frame
            window = _window_for(x)
            window[_PAST:] = x
            pairs = self._causal(block.time_conv, window).add_(self._vectors[block.time_conv])
            x = _copied(pairs.unflatten(-1, (2, -1)).movedim(3, 1)).flatten(0, 1)
        layer = block.resample[1]
        corners = _convolve_frames(x, self._filters[layer]).unflatten(-1, (2, 2, -1))
        # With the padding there is one more row and column. Corner (a, b) of pixel (i, j) is at (i + a, j + b).
        frame, row, column, a, b, channel = corners.stride()
        doubled = corners.as_strided(
            (len(x), x.shape[1], 2, x.shape[2], 2, layer.out_channels),
            (frame, row, row + a, column, column + b, channel),
        )
        return _Sum(_copied(doubled).flatten(3, 4).flatten(1, 2), self._vectors[layer])

    def _colours(self, norm: Any, layer: Any, state: _Sum) -> Tensor:
        """The last convolution. Each frame gives terms for itself and the next two, and only those are remembered."""
        activated = torch.empty_like(state.x)
        fused.add_norm_silu(
            state.x, state.bias, state.residual, gamma=self._vectors[norm], activated=activated
        )
        terms = _convolve_frames(activated, self._filters[layer])
        window = _window_for(terms)
        window[_PAST:] = terms
        self._exchange_past(layer, window)
        colours = self._vectors[layer]
        for offset, term in enumerate(window.split(layer.out_channels, -1)[: _PAST + 1]):
            colours = colours + term[offset : offset + len(terms)]
        return colours

    def _causal(self, layer: Any, window: Tensor) -> Tensor:
        """Without the bias, which cuDNN would add in a pass of its own."""
        self._exchange_past(layer, window)
        padding = (0, *(size // 2 for size in layer.kernel_size[1:]))
        out = F.conv3d(window[None].movedim(-1, 1), self._filters[layer], padding=padding)
        return out[0].movedim(0, -1).contiguous()

    def _exchange_past(self, layer: nn.Module, window: Tensor) -> None:
        """Put the layer's earlier frames at the start of `window`, and remember those at its end."""
        if layer in self._past:
            window[:_PAST] = self._past[layer]
            self._past[layer].copy_(window[-_PAST:])
        else:
            window[:_PAST] = 0
            if self._remembers:
                self._past[layer] = window[-_PAST:].clone()

    def _linear(self, layer: nn.Module, x: Tensor) -> Tensor:
        """A convolution of size one."""
        return F.linear(x, self._filters[layer].flatten(1), self._vectors[layer].to(x.dtype))


def _window_for(x: Tensor) -> Tensor:
    """Room for a causal convolution's input: the earlier frames, and then as many as `x` has."""
    return x.new_empty(_PAST + len(x), *x.shape[1:])


def _convolve_frames(x: Tensor, filters: Tensor) -> Tensor:
    return F.conv2d(x.movedim(-1, 1), filters, padding=1).movedim(1, -1).contiguous()


def _spread(shortcut: Any, x: Tensor, is_first: bool) -> Tensor:
    """As `DupUp3D`: a pixel's channels are repeated, and dealt out among the pixels that it becomes."""
    factors = shortcut.factor_t, shortcut.factor_s, shortcut.factor_s
    dealt = x[..., None].expand(*x.shape, shortcut.repeats).flatten(-2).unflatten(-1, (-1, *factors))
    frames = dealt.permute(0, 4, 1, 5, 2, 6, 3).flatten(4, 5).flatten(2, 3).flatten(0, 1).contiguous()
    return frames[shortcut.factor_t - 1 :] if is_first else frames


def _copied(view: Tensor) -> Tensor:
    """A contiguous copy. PyTorch works out each element's address, so it is quicker with fewer, wider elements."""
    word = torch.int64 if view.shape[-1] % 4 == 0 else view.dtype
    return view.view(word).contiguous().view(view.dtype)
