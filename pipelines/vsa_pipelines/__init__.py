"""Generation and fine-tuning with Video Sparse Attention: the code behind the `vsa` command."""

from typing import TYPE_CHECKING, Any

from vsa_pipelines.requirements import check_requirements

if TYPE_CHECKING:
    from vsa_pipelines.model.loading import load_pipeline

__all__ = ["load_pipeline"]


def __getattr__(name: str) -> Any:
    # Imported on first use: `vsa --help` must not wait for torch.
    if name == "load_pipeline":
        check_requirements()
        from vsa_pipelines.model.loading import load_pipeline

        return load_pipeline
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
