"""`vsa tune`: the fastest preset that keeps a model's videos close to its dense ones."""
