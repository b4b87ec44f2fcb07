# A bf16 product as CuTe DSL source. Building it needs the `cute` extra.
backend: cute
dtype: bf16
shape: [4096, 4096, 4096]
tile: [128, 128, 64]
stages: 6
cluster: [1, 1]
warp_specialization: pingpong
scheduler: persistent
