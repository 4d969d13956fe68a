"""From prompts and a model's name to video files.

`running` makes one video. `vsa generate` reads rows (`prompts`), names their files (`outputs`), gives each a job
(`planning`), and makes those that are missing (`batch`).
"""
