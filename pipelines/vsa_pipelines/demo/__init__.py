"""The small trained Wan pipeline that ships inside the package. scripts/demo trains and judges it."""

from pathlib import Path

MODEL = Path(__file__).parent / "model"
ADAPTER = Path(__file__).parent / "adapter"
DESCRIPTION = (
    "It draws one red, green, blue or yellow circle or square moving left, right, up or down, "
    'as in "a red circle moving right".'
)
