"""What the name of a FastVideo release says about it."""

import re

# FastVideo's checkpoints do not record the sparsity that they were trained with. These are what it runs them at.
FASTWAN_SPARSITIES = {"1.3B": 0.8, "5B": 0.0, "14B": 0.9}

# The first pattern found counts.
_RELEASES = {
    r"FastWan[^/]*-(FullAttn|QAD)": 0.0,
    **{rf"FastWan[^/]*-{re.escape(size)}": sparsity for size, sparsity in FASTWAN_SPARSITIES.items()},
    r"Wan2\.1-VSA": 0.9,
}


def release_sparsity(name: str) -> float | None:
    """From a Hub id or a path. 0 is a release that runs with dense attention; None is no known release."""
    found = (sparsity for pattern, sparsity in _RELEASES.items() if re.search(pattern, name, re.IGNORECASE))
    return next(found, None)
