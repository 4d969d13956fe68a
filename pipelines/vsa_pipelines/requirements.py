"""What the commands need beyond the library, which asks for less so that it forces no upgrade."""

from importlib import metadata

from packaging.version import Version

from vsa_pipelines.console import UserError

OLDEST = {"diffusers": "0.43", "transformers": "5.17", "accelerate": "1.15"}


def check_requirements() -> None:
    """Before these are imported. A development build counts as the release that it leads to."""
    installed = {name: metadata.version(name) for name in OLDEST}
    old = [name for name in OLDEST if Version(installed[name]).release < Version(OLDEST[name]).release]
    if old:
        have = " and ".join(f"{name} {installed[name]}" for name in old)
        wanted = " ".join(f'"{name}>={OLDEST[name]}"' for name in old)
        raise UserError(
            f"apply_vsa works with {have}, but the commands, apply_preset and load_pipeline need: pip install {wanted}"
        )
