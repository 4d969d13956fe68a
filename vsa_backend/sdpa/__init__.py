"""Standing in for scaled_dot_product_attention in code that is not ours. Nothing here needs diffusers."""
