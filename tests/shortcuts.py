"""Quicker ways to the same results on a CPU, for the test process and for its children."""

from contextlib import contextmanager
from unittest import mock

import torch

from vsa_backend import torch_backend

ORDERS = {}


@contextmanager
def each_grouping_once():
    """Grouping is slow on a CPU, and most tests repeat one. tests/ops checks that a head's order is its own."""
    group_tokens = torch_backend.group_tokens

    def of_head(q, k):
        key = q.shape, q.dtype, q.device, hash(torch.cat([q, k]).detach().double().cpu().numpy().tobytes())
        if key not in ORDERS:
            ORDERS[key] = group_tokens(q, k, "both")
        return ORDERS[key]

    def remembered(q, k, side):
        if side != "both":
            return group_tokens(q, k, side)
        samples = [map(of_head, q[i, None].split(1, 2), k[i, None].split(1, 2)) for i in range(len(q))]
        return torch.cat([torch.cat(list(heads), 1) for heads in samples])

    with mock.patch.object(torch_backend, "group_tokens", remembered):
        yield


def speed_up_torch():
    convolve_with_onednn()
    normalise_videos_quickly()
    leave_meta_weights_alone()


def convolve_with_onednn():
    """For one video of few channels PyTorch picks its own 3D convolution, which is up to ten times slower."""
    convolve = torch.nn.Conv3d._conv_forward

    def quicker(layer, x, weight, bias):
        is_plain = (
            layer.kernel_size == (3, 3, 3) and layer.padding_mode == "zeros" and layer.padding != "same"
        )
        is_float = (
            x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        )
        if is_plain and is_float and x.numel() > 10_000:
            return torch.mkldnn_convolution(
                x, weight, bias, layer.padding, layer.stride, layer.dilation, layer.groups
            )
        return convolve(layer, x, weight, bias)

    if torch.backends.mkldnn.is_available():
        torch.nn.Conv3d._conv_forward = quicker


def normalise_videos_quickly():
    """Wan's VAE takes norms across channels, and PyTorch's are slow along any axis but the last."""
    normalize = torch.nn.functional.normalize

    def quicker(x, *args, **options):
        if x.ndim != 5 or not x.is_cpu or args or options != {"dim": 1}:
            return normalize(x, *args, **options)
        return x * x.square().sum(1, keepdim=True).clamp_min(1e-24).rsqrt()

    torch.nn.functional.normalize = quicker


def leave_meta_weights_alone():
    """Initialising weights that have no memory is half the time of building a model on the meta device."""
    reset = torch.nn.Linear.reset_parameters
    torch.nn.Linear.reset_parameters = lambda layer: None if layer.weight.is_meta else reset(layer)
