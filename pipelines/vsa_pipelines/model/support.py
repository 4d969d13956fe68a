"""Whether and how a model is supported, from its configs and the headers of its weights."""

from collections.abc import Iterator

from vsa_backend.models._internal import COMPONENTS, describe_transformer, refusal
from vsa_pipelines.console import UserError
from vsa_pipelines.model.families import open_source
from vsa_pipelines.model.families.model import Model
from vsa_pipelines.model.weights.contents import folder_contents


def describe_support(name: str) -> Iterator[str]:
    model = open_source(name)
    yield f"{model.name}: {model.index.get('_class_name')}"
    refusals = {part: refusal(str(model.parts[part][1])) for part in COMPONENTS if part in model.parts}
    if not refusals:
        yield "not supported: it has no transformer."
        return
    for part, reason in refusals.items():
        yield f"{part}: {reason or describe_transformer(model.skeleton(part))}."
    if any(refusals.values()):
        return
    if (recipe := model.recipe) is not None:
        sparsity = "" if recipe.sparsity is None else f" at sparsity {recipe.sparsity}"
        yield f"FastH3: trained for {len(recipe.timesteps)} steps{sparsity}."
    if not isinstance(model, Model):
        yield "supported by apply_vsa(pipe), but not by the commands."
        return
    try:
        contents = {part: folder_contents(model, model.folder, part) for part in model.weighted_parts}
    except UserError as error:
        yield f"not supported: {error}"
        return
    for part in refusals:
        if (found := contents.get(part)) is None:
            yield f"{part}: its weights were not checked, as they are not here or have a quantiser of their own."
        elif found.quantised_dtypes:
            yield f"{part}: weights in {' and '.join(found.quantised_dtypes)}, which stay so in memory."
    if all(found is None or found.is_stock for found in contents.values()):
        yield "supported by apply_vsa(pipe), and by vsa generate and vsa compare."
    else:
        yield "supported by vsa generate, vsa compare and load_pipeline. diffusers' from_pretrained would misread it."
