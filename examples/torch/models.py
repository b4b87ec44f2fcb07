"""This module loads and patches the transformers models of gpt2.py and llama.py."""

import argparse

import comparison
import torch
import transformers

import gemmgen.torch


def _setting(text):
    key, _, value = text.partition("=")
    if not value.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=NUMBER")
    return key, int(value)


def make_parser(description):
    parser = comparison.make_parser(description)
    parser.add_argument("--model", help="a pretrained model's name or folder, in place of random weights")
    parser.add_argument(
        "--backend", default="gemmgen", help="of torch.compile; gemmgen is raced against inductor"
    )
    parser.add_argument(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=NUMBER",
        help="change a size in the model's configuration",
    )
    return parser


def backend_for(options, patched):
    return "inductor" if options.backend == "gemmgen" and not patched else options.backend


def load_model(options, kind, config, **fixed):
    """Load the pretrained model in bf16 if one is named, and otherwise make `config` with seeded weights."""
    comparison.start(options, f"transformers {transformers.__version__}")
    family = type(config)
    if options.model:
        config = transformers.AutoConfig.from_pretrained(options.model)
        if not isinstance(config, family):
            comparison.refuse(f"{options.model} is a {config.model_type} model, not {family.model_type}")
    for key, value in (*options.set, *fixed.items()):
        if not hasattr(config, key):
            comparison.refuse(f"{family.__name__} has no {key}")
        setattr(config, key, value)
    keywords = {"dtype": torch.bfloat16, "attn_implementation": "sdpa"}
    if options.model:
        return kind.from_pretrained(options.model, config=config, **keywords).to(options.device)
    with options.device:
        return kind.from_config(config, **keywords)


def patch_all(model):
    """Patch every layer or stop, since a layer left to PyTorch would compare PyTorch with itself."""
    report = gemmgen.torch.patch(model)
    if report.left:
        comparison.refuse(report)
    return report
