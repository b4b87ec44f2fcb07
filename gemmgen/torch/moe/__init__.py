"""This package runs a mixture-of-experts layer, and transformers' modules of experts."""
