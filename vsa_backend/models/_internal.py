"""What `vsa_pipelines` and the scripts use of the models. Not public: any release may change these names."""

from vsa_backend.models.compat import allow_parallelism_on_cpu, float32_modules, progress_bar_config
from vsa_backend.models.families import transformers_of, video_layers
from vsa_backend.models.ulysses import check_parallelism
from vsa_backend.models.watching import LayerView, watch_layers
from vsa_backend.models.weights.adapters import MANIFEST
from vsa_backend.models.weights.checkpoints import recorded_settings
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.indexer import INDEXERS, Indexer

__all__ = [
    "GATES", "INDEXERS", "MANIFEST", "Indexer", "LayerView", "allow_parallelism_on_cpu", "check_parallelism",
    "float32_modules", "progress_bar_config", "recorded_settings", "transformers_of", "video_layers", "watch_layers",
]  # fmt: skip
