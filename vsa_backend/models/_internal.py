"""What `vsa_pipelines` and the scripts use of the models. Not public: any release may change these names."""

from vsa_backend.models.compat import allow_parallelism_on_cpu, float32_modules, set_loaded_from
from vsa_backend.models.families import (
    COMPONENTS,
    Components,
    family_of,
    refusal,
    transformers_of,
    video_layers,
)
from vsa_backend.models.hooks import patch_of, without_vsa
from vsa_backend.models.steps import configure_progress_bar, current_step
from vsa_backend.models.threads import Running
from vsa_backend.models.ulysses import check_parallelism
from vsa_backend.models.watching import LayerView, watch_layers
from vsa_backend.models.weights import fasth3
from vsa_backend.models.weights.adapters import (
    MANIFEST,
    WEIGHTS_PATTERN,
    Fitted,
    locate_adapter,
    read_adapter,
)
from vsa_backend.models.weights.checkpoints import forget_settings, recorded_settings
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.indexer import INDEXERS, Indexer
from vsa_backend.models.weights.lora import Lora
from vsa_backend.models.weights.modules import head_shape

__all__ = [
    "COMPONENTS", "GATES", "INDEXERS", "MANIFEST", "WEIGHTS_PATTERN", "Components", "Fitted", "Indexer", "LayerView",
    "Lora", "Running", "allow_parallelism_on_cpu", "check_parallelism", "configure_progress_bar", "current_step",
    "family_of", "fasth3", "float32_modules", "forget_settings", "head_shape", "locate_adapter",
    "patch_of", "read_adapter", "recorded_settings", "refusal", "set_loaded_from", "transformers_of", "video_layers",
    "watch_layers", "without_vsa",
]  # fmt: skip
