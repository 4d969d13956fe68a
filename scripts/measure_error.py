"""Measure each mode's error against dense attention, on the heads of a trained video transformer.

    python scripts/measure_error.py record clip.mp4 -o heads.safetensors
    python scripts/measure_error.py measure heads.safetensors

`record` runs V-JEPA 2 (a 1.3 GB download; 3D RoPE and full attention) on the start of a clip, and keeps q, k and v of
two heads in every second layer. `measure` prints the relative L2 error, averaged over those heads and with
its standard error, and how near each head comes to a tolerance.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import av
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModel

from vsa_backend import video_sparse_attention
from vsa_backend.attention import attend
from vsa_backend.ops.stages import Inputs
from vsa_backend.selection import in_millionths
from vsa_backend.torch_backend.attention import sdpa
from vsa_pipelines.bench.peers import dense_int8, dense_int8_runs_on, sol, spark, spark_runs_on
from vsa_pipelines.console import UserError
from vsa_pipelines.files import atomic_path, check_writable

MODEL = "facebook/vjepa2-vitl-fpc64-256"
FORMAT_VERSION = "1"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MODES = {"tiles dropped": "vsa", "pooled": "pooled", "grouped": "grouped"}


class HeadRecorder(TorchFunctionMode):
    """Keeps q, k and v of two heads, which change with the layer, from every second attention call."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = 0
        self.kept: list[list[Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            if self.layer % 2:
                heads = [head % args[0].shape[1] for head in (self.layer, 5 * self.layer + 7)]
                self.kept.append([x[:, heads].transpose(1, 2).to("cpu", torch.bfloat16) for x in args[:3]])
            self.layer += 1
        return function(*args, **kwargs or {})


def read_clip(path: Path, frames: int, pixels: int) -> Tensor:
    """[frames, 3, pixels, pixels]: the middle square of the first frames, normalised as the model expects."""
    try:
        with av.open(str(path.absolute())) as container:
            images = [
                torch.from_numpy(frame.to_ndarray(format="rgb24"))
                for frame in islice(container.decode(video=0), frames)
            ]
    except (av.FFmpegError, IndexError) as error:
        raise UserError(f"cannot read a video from {path}: {error}") from error
    if len(images) < frames:
        raise UserError(f"{path} has {len(images)} frames, and {frames} are needed. Lower --frames.")
    clip = torch.stack(images).permute(0, 3, 1, 2)
    side = min(clip.shape[2:])
    for axis in 2, 3:
        clip = clip.narrow(axis, (clip.shape[axis] - side) // 2, side)
    clip = F.interpolate(clip / 255, pixels, mode="bilinear", antialias=True)
    return (clip - torch.tensor(IMAGENET_MEAN)[:, None, None]) / torch.tensor(IMAGENET_STD)[:, None, None]


def record(args: argparse.Namespace) -> None:
    if min(args.frames, args.side) < 1:
        raise UserError("--frames and --side count tokens, so they must be 1 or more.")
    check_writable(args.output.parent)
    config = AutoConfig.from_pretrained(args.model)
    config.crop_size = args.side * config.patch_size
    clip = read_clip(args.clip, args.frames * config.tubelet_size, config.crop_size)
    model = AutoModel.from_pretrained(
        args.model, config=config, attn_implementation="sdpa", use_safetensors=True
    )
    with torch.no_grad(), torch.autocast(args.device.type, torch.bfloat16), HeadRecorder() as recorder:
        model.to(args.device)(clip[None].to(args.device), skip_predictor=True)
    tensors = {
        name: torch.cat(layers, 2)
        for name, layers in zip("qkv", zip(*recorder.kept, strict=True), strict=True)
    }
    with atomic_path(args.output) as draft:
        save_file(
            tensors,
            draft,
            {"format_version": FORMAT_VERSION, "grid": json.dumps([args.frames, args.side, args.side])},
        )
    print(f"Wrote {tensors['q'].shape[2]} heads of {tensors['q'].shape[1]:,} tokens to {args.output}")


def read_heads(path: Path, device: torch.device) -> tuple[list[Tensor], list[int]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format_version") == FORMAT_VERSION:
                return [file.get_tensor(name).to(device) for name in "qkv"], json.loads(metadata["grid"])
    except SafetensorError as error:
        raise UserError(f"{path} is not a safetensors file. Give what `record` wrote.") from error
    raise UserError(f"{path} was not written by this version of `record`.")


def head_errors(got: Tensor, want: Tensor) -> Tensor:
    return ((got - want).square().sum((0, 1, 3)) / want.square().sum((0, 1, 3))).sqrt()


def mean_error(got: Tensor, dense: Tensor) -> str:
    """`got` may be for only the last queries."""
    errors = head_errors(got, dense[:, -got.shape[1] :])
    return f"{errors.mean():.4f}±{errors.std() / len(errors) ** 0.5:.4f}"


def print_peers(q: Tensor, k: Tensor, v: Tensor, dense: Tensor) -> None:
    """Those that take no sparsity. Without its kernels Sol runs its reference, which holds a head's every logit."""
    rows = {"dense, int8": video_sparse_attention(q, k, v, mode="grouped", sparsity=0, precision="int8")}
    if dense_int8_runs_on(q):
        rows["kitchen's int8"] = dense_int8(q, k, v)
    if find_spec("comfy_kitchen"):
        dim = q.shape[3]
        heads = zip(*(F.pad(x, (0, 128 - dim)).split(1, 2) for x in (q, k, v)), strict=True)
        outs = [sol(*(x.contiguous() for x in head), scale=dim**-0.5) for head in heads]
        rows["Sol"] = torch.cat(outs, 2)[..., :dim]
    for name, out in rows.items():
        print(f"{name:14}", mean_error(out, dense), flush=True)


def print_tolerances(q: Tensor, k: Tensor, v: Tensor, dense: Tensor, tolerances: Sequence[float]) -> None:
    print("tolerance  share kept  error over tolerance: least, median, ninth in ten, largest")
    for tolerance in tolerances:
        out, lengths = attend(Inputs(q=q, k=k, v=v, mode="grouped", tolerance=in_millionths(tolerance)))
        assert lengths is not None
        ratios = (head_errors(out, dense) / tolerance).quantile(
            dense.new_tensor([0, 0.5, 0.9, 1]), interpolation="higher"
        )
        print(
            f"{tolerance:9g} {lengths.float().mean() / lengths.shape[2]:11.3f}",
            *(f"{ratio:7.2f}" for ratio in ratios),
        )


def measure(args: argparse.Namespace) -> None:
    (q, k, v), grid = read_heads(args.heads, args.device)
    is_few = (torch.arange(k.shape[1], device=k.device) % 700 == 3)[:, None, None]
    q = q * args.sharpen
    k = torch.where(is_few, k * args.few[0], k)
    v = torch.where(is_few, v * args.few[1], v)
    if args.outliers:
        k = k * torch.where(torch.arange(k.shape[-1], device=k.device) == 0, 8, 1).to(k.dtype) + 20
    dense = sdpa(q.float(), k.float(), v.float())
    rows: dict[str, Callable[..., Tensor]] = {
        name: partial(video_sparse_attention, q, k, v, grid, mode=mode) for name, mode in MODES.items()
    }
    rows["grouped, int8"] = partial(rows["grouped"], precision="int8")
    if spark_runs_on(q):
        rows["Spark"] = partial(spark, q, k, v)
    last = q.shape[1] // 4
    rows["last quarter"] = lambda sparsity: rows["grouped"](sparsity=sparsity)[:, -last:]
    rows["those alone"] = partial(video_sparse_attention, q[:, -last:], k, v, mode="grouped")
    machine = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type
    print(
        f"{dense.shape[2]} heads of {math.prod(grid):,} tokens, on {machine} with torch {torch.__version__}"
    )
    print(f"{'sparsity':14}", *(f"{sparsity:13g}" for sparsity in args.sparsity))
    for name in args.rows or rows:
        errors = (mean_error(rows[name](sparsity=sparsity), dense) for sparsity in args.sparsity)
        print(f"{name:14}", *errors, flush=True)
    if not args.rows:
        print_peers(q, k, v, dense)
    print_tolerances(q, k, v, dense, args.tolerance)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    recording, measuring = commands.add_parser("record"), commands.add_parser("measure")
    recording.add_argument("clip", type=Path)
    recording.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    recording.add_argument("--model", default=MODEL, metavar="ID_OR_FOLDER", help="default: %(default)s")
    recording.add_argument(
        "--frames", type=int, default=24, help="in tokens, of two frames each (default: 24)"
    )
    recording.add_argument("--side", type=int, default=24, help="height and width in tokens (default: 24)")
    measuring.add_argument("heads", type=Path, help="what `record` wrote")
    measuring.add_argument("--sparsity", type=float, nargs="+", default=[0.9375, 0.875, 0.75])
    measuring.add_argument(
        "--rows", nargs="+", choices=[*MODES, "grouped, int8"], help="default: all, and the peers"
    )
    measuring.add_argument("--tolerance", type=float, nargs="*", default=[0.03, 0.1])
    measuring.add_argument("--sharpen", type=float, default=1, metavar="X", help="multiply q by X")
    measuring.add_argument(
        "--few",
        type=float,
        nargs=2,
        default=[1, 1],
        metavar=("K", "V"),
        help="multiply one key and value in 700",
    )
    measuring.add_argument(
        "--outliers", action="store_true", help="make a channel of k 8 times larger, then add 20"
    )
    for command, run in (recording, record), (measuring, measure):
        command.add_argument(
            "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
        )
        command.set_defaults(run=run)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (UserError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
