"""The weights that VSA adds to a model, and the files that hold them."""
