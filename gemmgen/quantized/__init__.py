"""This package holds the formats of quantized weights, packs them, and reads checkpoints into plain arrays.

It launches no kernel of its own. It computes with the library that owns the arrays, on their device.
"""
