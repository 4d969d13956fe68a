"""The models that the commands run: a file for each family, and its line in `FAMILIES`."""

import os
from dataclasses import replace

from vsa_pipelines.console import UserError
from vsa_pipelines.model.families import cogvideox, cosmos, h3, hunyuan, ltx, ltx2, wan
from vsa_pipelines.model.families.model import Model
from vsa_pipelines.model.source import ModelSource, read_source

FAMILIES: tuple[type[Model], ...] = (
    wan.Wan,
    hunyuan.HunyuanVideo,
    hunyuan.HunyuanVideo15,
    cogvideox.CogVideoX,
    ltx.Ltx,
    cosmos.Cosmos,
    ltx2.Ltx2,
    h3.H3,
)
_BY_PIPELINE = {name: family for family in FAMILIES for name in (*family.pipelines, *family.other_names)}


def open_source(name: str | os.PathLike[str], revision: str | None = None) -> ModelSource:
    """A `Model`, if the commands can run it."""
    source = read_source(name, revision, _BY_PIPELINE)
    if (family := _BY_PIPELINE.get(source.pipeline)) is None:
        return source
    return family(**vars(replace(source, pipeline=family.other_names.get(source.pipeline, source.pipeline))))


def open_model(name: str | os.PathLike[str], revision: str | None = None) -> Model:
    if not isinstance(model := open_source(name, revision), Model):
        raise UserError(
            f"{model.name} is a {model.pipeline}, and the pipelines that can be run are {', '.join(_BY_PIPELINE)}. "
            "`vsa info --model` says whether apply_vsa takes it in Python."
        )
    return model
