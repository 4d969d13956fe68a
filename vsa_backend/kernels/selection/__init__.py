"""Choosing tiles: scores, the indexer, true tile mass and the token table."""
