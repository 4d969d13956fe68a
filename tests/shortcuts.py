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
