"""This package runs layers whose weights are quantized, and loads the checkpoints that hold them."""
