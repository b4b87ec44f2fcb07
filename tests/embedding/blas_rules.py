"""NAME_gemm's results against NumPy's, for the emulator and the GPU."""

import itertools

import numpy as np

TYPES = {"fp32": np.float32, "fp64": np.float64}
# Each has m, n and k, alpha and beta, and the padding of every column.
CALLS = [
    ((33, 18, 21), 2.0, -3.0, 1),
    ((64, 48, 32), 1.0, 0.0, 0),
    ((5, 1, 7), -1.0, 1.0, 3),
    ((9, 6, 4), 0.0, 2.0, 2),
    ((9, 6, 4), 0.0, 0.0, 0),
    ((9, 6, 0), np.inf, 0.5, 0),
]


def check_gemm(library, dtype, transposes, to_device, from_device):
    """What BLAS leaves unread holds NaN. `to_device` gives an array and its address."""
    random = np.random.default_rng(0)

    def stored(rows, columns, padding, is_read):
        """Returns a column-major matrix's values, and the array with its padding."""
        whole = np.full((columns, max(rows + padding, 1)), np.nan, TYPES[dtype])
        values = random.integers(-3, 4, (rows, columns)).astype(whole.dtype)
        whole[:, :rows] = values.T if is_read else np.nan
        return values, whole

    for ((m, n, k), alpha, beta, padding), letters in itertools.product(CALLS, transposes):
        a, whole_a = stored(*((m, k) if letters[0] in "Nn" else (k, m)), padding, alpha != 0)
        b, whole_b = stored(*((k, n) if letters[1] in "Nn" else (n, k)), padding, alpha != 0)
        c, whole_c = stored(m, n, padding, beta != 0)
        a, b = (x if letter in "Nn" else x.T for x, letter in zip((a, b), letters, strict=True))
        expected = whole_c.copy()
        expected[:, :m] = ((alpha if k else 0) * (a @ b) + beta * c).T

        placed = [to_device(each) for each in (whole_a, whole_b, whole_c)]
        lds = (each.shape[1] for each in (whole_a, whole_b, whole_c))
        first, second, third = ((address, dtype, ld) for (_, address), ld in zip(placed, lds, strict=True))
        arguments = letters, (m, n, k), alpha, first, second, beta, third
        size = library.gemm_workspace_size(*arguments)
        _workspace, address = to_device(np.zeros(size + 1, np.int8))
        library.gemm(*arguments, workspace=address, size=size)
        result = from_device(placed[2][0]).reshape(expected.shape)
        np.testing.assert_array_equal(result, expected, err_msg=str(arguments))
