"""What the tests run in other processes. A fork server imports this once, so each child starts at once.

CUDA does not survive a fork, so beside a GPU each child starts afresh.
"""

import gc
import itertools
import multiprocessing
import os
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import diffusers
import torch
from accelerate.commands import launch
from matplotlib.figure import Figure
from safetensors.torch import save_file
from torch.distributed import run as torchrun

from tests import ROOT
from tests.pipelines.helpers import save_undrawn
from tests.shortcuts import speed_up_torch
from vsa_pipelines import load_pipeline, video
from vsa_pipelines.cli import main
from vsa_pipelines.finetune import checkpoints, losses, run
from vsa_pipelines.generation import batch, records, running, writer

# Or each child would import these when it first needs them.
PRELOADED = (diffusers.WanPipeline, diffusers.HunyuanVideo15Pipeline, diffusers.LTXPipeline, run, batch)
gc.freeze()  # as in tests/conftest.py
FORKS = not torch.cuda.is_available()
FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
SUMMATION_ORDER = 1e-3  # AdamW magnifies the rounding of small gradients


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def exit_codes(target, *argument_lists):
    """Run `target` once for each list of arguments, all at the same time."""
    context = multiprocessing.get_context("forkserver" if FORKS else "spawn")
    context.set_forkserver_preload([__name__])
    children = [context.Process(target=target, args=arguments) for arguments in argument_lists]
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path])):
        for child in children:
            child.start()
    for child in children:
        child.join(90)
        child.kill()
    return [child.exitcode for child in children]


def ranks(count, environment=()):
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [shared | dict(environment, RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(count)]


def on_ranks(count, arguments, environment=()):
    assert exit_codes(finetune, *((arguments, rank) for rank in ranks(count, environment))) == [0] * count


def _set_up(environment):
    os.environ.update(environment, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    torch.set_num_threads(1)
    gc.set_threshold(100_000)
    Figure.savefig = save_undrawn
    speed_up_torch()


def launched(launcher, arguments, folder):
    """What all ranks print to stdout and stderr, under `torchrun` or `accelerate launch` on the CPU."""
    codes = exit_codes(_launch, [launcher, list(map(str, arguments)), folder])
    out, err = ((folder / name).read_text() for name in ("stdout", "stderr"))
    assert codes == [0], err
    return out, err


def _launch(launcher, arguments, folder):
    """Both launchers end in torchrun's `run`. Here it forks the ranks, which would each take 10 s to import."""
    _set_up({"CUDA_VISIBLE_DEVICES": ""})
    for descriptor, name in enumerate(["stdout", "stderr"], 1):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    start_ranks = torchrun.run

    def forking(options):
        options.run_path, options.start_method = True, "fork"
        start_ranks(options)

    if FORKS:
        torchrun.run = forking
        # After a fork PyTorch makes a new thread pool on first use, and fails if two threads are first at once.
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    sys.argv[1:] = arguments
    {"torchrun": torchrun, "accelerate launch": launch}[launcher].main()


def finetune(arguments, environment=()):
    _set_up(environment)
    sys.exit(main(["finetune", *arguments]))


def finetune_until_killed_while_saving(arguments, checkpoint):
    def save_half(tensors, file):
        save_file(tensors, file)
        if checkpoint in str(file):
            os.truncate(file, file.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoints.save_file = save_half
    finetune(arguments)


def finetune_until_terminated(arguments, environment, step):
    """Only the last process is sent the signal."""
    steps, flow = itertools.count(1), losses.flow

    def signalling(*args):
        if next(steps) == step and environment["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        return flow(*args)

    losses.LOSSES["flow"] = signalling
    finetune(arguments, environment)


def generate(arguments, environment=()):
    _set_up(environment)
    sys.exit(main(["generate", *arguments]))


def generate_with_one_rank_failing(arguments, environment):
    if environment["RANK"] == "0":
        run, calls = running.run, itertools.count()
        running.run = lambda *args: run(*args) if next(calls) else 1 / 0
    with mock.patch("vsa_pipelines.generation.ranks._PATIENCE_AFTER_A_FAILURE", timedelta(seconds=0.2)):
        generate(arguments, environment)


# The call before which a signal comes: whose, which, and how many of them pass first.
MOMENTS = {
    "loading": (running, "load", 0),
    "denoising": (diffusers.UniPCMultistepScheduler, "step", 1),
    "decoding": (diffusers.AutoencoderKLWan, "decode", 0),
    "opening": (writer, "write_video", 0),
    "encoding": (video, "as_frames", 1),
    "renaming": (Path, "replace", 0),
    "indexing": (records.Index, "add", 0),
}


def generate_until(arguments, moment, signal_number):
    owner, name, passing = MOMENTS[moment]
    function, calls = getattr(owner, name), itertools.count()

    def signalling(*args, **kwargs):
        if next(calls) == passing:
            os.kill(os.getpid(), signal_number)
        return function(*args, **kwargs)

    setattr(owner, name, signalling)
    generate(arguments)


def generate_latents(model, adapter, prompt, file):
    pipe = load_pipeline(model, adapter=adapter, device="cpu")
    latents = pipe(prompt, generator=torch.Generator().manual_seed(0), output_type="latent").frames
    save_file({"latents": latents}, file)
