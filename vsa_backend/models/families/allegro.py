"""Allegro."""

from vsa_backend.models.families.family import PatchedFamily


class Allegro(PatchedFamily):
    name = "Allegro"
