# A few tokens against a large weight of 4-bit codes, which gemmgen.quantize or decode_int4_pack has packed.
dtype: {a: bf16, b: int4}
group_size: 128
shape: [16, 4096, 14336]
