"""Room for our graphs: compiled blocks have a dense and a sparse one for each graph of stock blocks."""

import torch


class _Widened(int):
    """A limit that knows the user's own, so that neither Ctrl-C nor another thread can lose that."""

    original: int


def widen_recompile_limit(factor: int) -> None:
    """Past Dynamo's limit a block runs eagerly, or with `fullgraph` raises. Ours must not get there before stock's."""
    limit = torch.compiler.config.recompile_limit
    original = limit.original if isinstance(limit, _Widened) else limit
    widened = _Widened(original * factor)
    widened.original = original
    torch.compiler.config.recompile_limit = widened


def restore_recompile_limit() -> None:
    if not torch.compiler.is_compiling():
        limit = torch.compiler.config.recompile_limit
        if isinstance(limit, _Widened):
            torch.compiler.config.recompile_limit = limit.original
