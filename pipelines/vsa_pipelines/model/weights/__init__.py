"""Files of weights: what they hold, under whichever names and quantisation, and loading them into a model."""
