/* Fortran's SGEMM and DGEMM for one thread, on matrices in host memory, through a generated library.
 *
 *     gemmgen build --suite examples/blas/products.csv --library blas
 *     cc -shared -fPIC examples/blas/fortran.c generated/blas/blas.c -Igenerated/blas -I$CUDA_HOME/include -lcuda -o gemm.so
 *     LD_PRELOAD=./gemm.so a_program_that_calls_blas
 */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "blas.h"

void xerbla_(const char *routine, const int *info, size_t length);

static void check(blas_status status)
{
    if (status) fprintf(stderr, "gemm: %s\n", blas_error_string(status)), exit(EXIT_FAILURE);
}

static size_t span(int rows, int columns, int ld) { return rows && columns ? (size_t)ld * (columns - 1) + rows : 0; }

static void gemm(const char *routine, blas_type type, size_t size, char transa, char transb, int m, int n, int k,
                 double alpha, const void *a, int lda, const void *b, int ldb, double beta, void *c, int ldc)
{
    static blas_library *library;
    static CUcontext context;
    static CUdeviceptr buffers[4]; /* for A, B, C and the workspace. They only grow */
    static size_t capacities[4];
    if (!library) check(cuInit(0)), check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    if (!library) check(blas_load(&library));

    size_t bytes[4];
    const blas_status status = blas_gemm_workspace_size(
        library, transa, transb, m, n, k, alpha, NULL, type, lda, NULL, type, ldb, beta, NULL, type, ldc, &bytes[3]);
    const int info = blas_gemm_info(status);
    if (info) {
        xerbla_(routine, &info, 6);
        return;
    }
    check(status);

    const void *const hosts[] = {a, b, c};
    bytes[0] = alpha == 0 ? 0 : size * (transa == 'N' || transa == 'n' ? span(m, k, lda) : span(k, m, lda));
    bytes[1] = alpha == 0 ? 0 : size * (transb == 'N' || transb == 'n' ? span(k, n, ldb) : span(n, k, ldb));
    bytes[2] = size * span(m, n, ldc);
    for (int i = 0; i < 4; ++i) {
        if (bytes[i] > capacities[i]) {
            if (buffers[i]) check(cuMemFree(buffers[i]));
            check(cuMemAlloc(&buffers[i], capacities[i] = bytes[i]));
            if (i == 3) check(blas_workspace_init(library, (void *)buffers[i], bytes[i], NULL));
        }
        if (i < 3 && bytes[i]) check(cuMemcpyHtoD(buffers[i], hosts[i], bytes[i]));
    }
    check(blas_gemm(library, transa, transb, m, n, k, alpha, (void *)buffers[0], type, lda, (void *)buffers[1], type, ldb,
                    beta, (void *)buffers[2], type, ldc, (void *)buffers[3], capacities[3], NULL));
    if (bytes[2]) check(cuMemcpyDtoH(c, buffers[2], bytes[2]));
}

#define DEFINE_GEMM(symbol, routine, Real, type)                                                                    \
    void symbol(const char *transa, const char *transb, const int *m, const int *n, const int *k, const Real *alpha, \
                const Real *a, const int *lda, const Real *b, const int *ldb, const Real *beta, Real *c, const int *ldc) \
    {                                                                                                               \
        gemm(routine, type, sizeof(Real), *transa, *transb, *m, *n, *k, *alpha, a, *lda, b, *ldb, *beta, c, *ldc);  \
    }

DEFINE_GEMM(sgemm_, "SGEMM ", float, blas_type_fp32)
DEFINE_GEMM(dgemm_, "DGEMM ", double, blas_type_fp64)
