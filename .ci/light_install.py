"""Run what docs/comfyui.md says needs only torch, triton and einops, with every other installed package hidden."""

import re
import sys
from importlib.metadata import packages_distributions, requires


def canonical(requirement: str) -> str:
    return re.sub(r"[_.]", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


owners = packages_distributions()
installed = {canonical(name) for names in owners.values() for name in names}
needed = ["torch", "triton", "einops"]
for name in needed:  # grows as it is read
    required = {canonical(line) for line in requires(name) or () if "extra ==" not in line}
    needed += required & installed - set(needed)
for module, names in owners.items():
    if module != "vsa_backend" and not any(canonical(name) in needed for name in names):
        sys.modules.setdefault(module, None)  # importing it now fails
assert sys.modules["diffusers"] is sys.modules["numpy"] is None

import torch  # noqa: E402

import vsa_backend.kernels  # noqa: E402
from vsa_backend.comfyui import VideoSparseAttention  # noqa: E402


class Model:
    def clone(self) -> "Model":
        self.model_options = {}
        return self


q, k, v = torch.randn(3, 1, 512, 1, 64)
want = vsa_backend.video_sparse_attention(q, k, v, mode="grouped", sparsity=0.75)

with vsa_backend.sparse_sdpa(sparsity=0.75, min_tokens=1):
    got = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
torch.testing.assert_close(got.transpose(1, 2), want)

(model,) = VideoSparseAttention().patch(Model(), sparsity="0.75", tolerance="", dense_layers=0, min_tokens=1)
options = model.model_options["transformer_options"]
got = options["optimized_attention_override"](
    None, *(x.flatten(2) for x in (q, k, v)), 1, transformer_options=options
)
torch.testing.assert_close(got, want.flatten(2))
