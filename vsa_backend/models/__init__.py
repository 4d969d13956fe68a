"""Video Sparse Attention inside diffusers' video transformers."""

from vsa_backend.models.apply import apply_vsa, load_vsa, remove_vsa, save_vsa, settings_of
from vsa_backend.models.families import register_family
from vsa_backend.models.families.family import Family
from vsa_backend.models.layer import ShortSequenceWarning
from vsa_backend.models.measuring import measure_error
from vsa_backend.models.patch import dense_baseline
from vsa_backend.models.processor import VSAAttnProcessor
from vsa_backend.models.weights.gates import gate_parameters

__all__ = [
    "Family",
    "ShortSequenceWarning",
    "VSAAttnProcessor",
    "apply_vsa",
    "dense_baseline",
    "gate_parameters",
    "load_vsa",
    "measure_error",
    "register_family",
    "remove_vsa",
    "save_vsa",
    "settings_of",
]
