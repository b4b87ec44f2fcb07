"""Quantized checkpoints on a GPU."""

from tests.pytorch import test_quantized_models

test_generating = test_quantized_models.test_a_checkpoint_generates_as_its_twin_does
test_lora = test_quantized_models.test_lora_trains_on_a_quantized_model
