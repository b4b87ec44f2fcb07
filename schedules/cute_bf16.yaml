# A bf16 product as CuTe DSL source. Building it needs the `cute` extra.
backend: cute
dtype: bf16
shape: [4096, 4096, 4096]
tile: [128, 256, 64]
stages: 4
cluster: [2, 1]
warp_specialization: cooperative
scheduler: persistent
