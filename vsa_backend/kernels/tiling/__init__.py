"""From tokens to tiles: the tile table, grouping, reordering and tile means."""
