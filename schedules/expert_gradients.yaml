# The weights' gradients in a mixture of experts: dz.T @ x[index], with one matrix for each expert's part of K.
dtype: bf16
layout: {a: col, b: row}
grouped: k
gather: b
shape: [1536, 2048, 4096]  # K counts the tokens of all groups
