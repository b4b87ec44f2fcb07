# 128 outputs a thread, and a producer warp that loads by TMA, so the others do nothing but multiply. Hopper only.
dtype: fp32
layout: row
tile: [128, 256, 32]
thread_tile: [8, 16]
warp_specialization: cooperative
scheduler: persistent
