"""A file is judged from its header, and its weights are never on the host twice."""

import json
import math
import re
import sys
from pathlib import Path

import psutil
import pytest
import torch
from diffusers import WanTransformer3DModel
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.pipelines.model.stored import in_fp8, loaded, original, write
from vsa_pipelines.model.weights import mapping
from vsa_pipelines.model.weights.contents import read_contents
from vsa_pipelines.model.weights.names import Names

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and writes a sparse file")


def mapped_bytes(file):
    maps = Path("/proc/self/maps").read_text()
    spans = re.findall(rf"^(\w+)-(\w+) .* {re.escape(str(file))}$", maps, re.MULTILINE)
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def test_a_file_larger_than_the_machines_memory_is_judged_from_its_header(tmp_path):
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    with torch.device("meta"):
        model = WanTransformer3DModel(num_layers=1, ffn_dim=memory // 10_000)
    header, size = {}, 0
    for x in Names(model).originals:
        if "gate" not in x.name:
            start, size = size, size + 2 * math.prod(x.shape)
            header[x.name] = {"dtype": "BF16", "shape": x.shape, "data_offsets": [start, size]}
    text, file = json.dumps(header).encode(), tmp_path / "hollow.safetensors"
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(8 + len(text) + size)
    contents = read_contents([file], model, file.name)
    assert contents.nbytes == size > memory
    assert mapped_bytes(file) == 0
    file.unlink()


def test_weights_stay_in_the_files_pages_which_are_let_go_with_them(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "WINDOW_BYTES", 1 << 20)
    model = tiny.tiny_wan_transformer(ffn_dim=1 << 15)  # four matrices of 1 MiB in FP8
    file = write(tmp_path / "f.safetensors", in_fp8(original(model))[0])
    got = loaded(model, file)
    for left, block in zip((4, 2), got.blocks, strict=True):
        assert mapped_bytes(file) // 2**20 == left
        for weight in block.parameters():
            weight.data = weight.data.clone()  # as pinning does
    assert mapped_bytes(file) == 0


def test_weights_that_are_converted_leave_nothing_mapped(tmp_path):
    model = tiny.tiny_wan_transformer(ffn_dim=1 << 13)
    file = write(tmp_path / "f.safetensors", original(model))
    got = loaded(model, file, torch.bfloat16)
    assert got.dtype == torch.bfloat16 and mapped_bytes(file) == 0


@given(
    sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=8), first=st.integers(0, 9), keep=st.booleans()
)
def test_a_mapped_tensor_has_its_bytes_wherever_it_lies(tmp_path_factory, sizes, first, keep):
    tensors = [torch.randn(size) for size in sizes]
    content, spans = bytes(first), []
    for tensor in tensors:
        spans.append(mapping.Span(len(content), len(content) + tensor.nbytes))
        content += tensor.numpy().tobytes()
    (path := tmp_path_factory.mktemp("mapped") / "file").write_bytes(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapping, "WINDOW_BYTES", 10_000)
        patch.setattr(mapping, "SMALLEST_MAPPED", 100)
        file = mapping.MappedFile(path, spans)
        got = [file.read(span, torch.float32, keep) for span in spans]
    for tensor, want in zip(got, tensors, strict=True):
        assert torch.equal(tensor, want)
        tensor.zero_()
    assert path.read_bytes() == content
