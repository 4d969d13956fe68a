"""Training and judging the demo model. The scripts beside this folder are its entry points."""
