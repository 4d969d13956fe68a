"""The refiner of Sana WM. It makes a video chunk by chunk, and attends to the cached keys of earlier chunks too."""

from vsa_backend.models.families.family import Family


class SanaWMRefiner(Family):
    name = "Sana WM's refiner"
    leading_keys = "video"
