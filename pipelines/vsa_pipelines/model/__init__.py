"""What a model is, and loading it. Generation, comparison and fine-tuning all start here."""
