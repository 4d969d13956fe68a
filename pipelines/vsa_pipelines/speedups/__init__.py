"""What makes a pipeline faster besides sparse attention: a file for each field of `request.Speedups`.

They ask the pipeline's own parts what they need to know, and never a model's name or folder. So they serve a
pipeline that the user built.
"""
