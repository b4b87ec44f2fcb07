/* Fortran's SGEMM and DGEMM for one thread, through a generated library. Each call copies its matrices to the GPU.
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

static void check(blas_status status) { if (status) fprintf(stderr, "gemm: %s\n", blas_error_string(status)), exit(1); }

/* Counts the elements from a matrix's first to its last. */
static size_t span(char trans, int rows, int columns, int ld)
{
    if (trans != 'N' && trans != 'n') return span('N', columns, rows, ld);
    return rows && columns ? (size_t)ld * (columns - 1) + rows : 0;
}

static void gemm(const char *routine, blas_type type, size_t size, char transa, char transb, int m, int n, int k,
                 double alpha, const void *a, int lda, const void *b, int ldb, double beta, void *c, int ldc)
{
    static blas_library *library;
    static CUcontext context;
    if (!library) check(cuInit(0)), check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    if (!library) check(blas_load(&library));

    /* These are for A, B, C and the workspace. If alpha is 0, A and B need not exist. */
    const void *hosts[] = {a, b, c, NULL};
    size_t bytes[] = {alpha ? size * span(transa, m, k, lda) : 0, alpha ? size * span(transb, k, n, ldb) : 0,
                      size * span('N', m, n, ldc), 0};
    CUdeviceptr copies[4];
    const int info = blas_gemm_info(blas_gemm_workspace_size(
        library, transa, transb, m, n, k, alpha, NULL, type, lda, NULL, type, ldb, beta, NULL, type, ldc, &bytes[3]));
    if (info) { xerbla_(routine, &info, 6); return; }

    for (int i = 0; i < 4; ++i) check(cuMemAlloc(&copies[i], bytes[i] + 1)); /* which refuses a size of 0 */
    for (int i = 0; i < 3; ++i) check(cuMemcpyHtoD(copies[i], hosts[i], bytes[i]));
    check(blas_workspace_init(library, (void *)copies[3], bytes[3], NULL));
    check(blas_gemm(library, transa, transb, m, n, k, alpha, (void *)copies[0], type, lda, (void *)copies[1], type, ldb,
                    beta, (void *)copies[2], type, ldc, (void *)copies[3], bytes[3], NULL));
    check(cuMemcpyDtoH(c, copies[2], bytes[2]));
    for (int i = 0; i < 4; ++i) check(cuMemFree(copies[i]));
}

#define DEFINE_GEMM(symbol, routine, Real, type)                                                                         \
    void symbol(const char *transa, const char *transb, const int *m, const int *n, const int *k, const Real *alpha,     \
                const Real *a, const int *lda, const Real *b, const int *ldb, const Real *beta, Real *c, const int *ldc) \
    { gemm(routine, type, sizeof(Real), *transa, *transb, *m, *n, *k, *alpha, a, *lda, b, *ldb, *beta, c, *ldc); }

DEFINE_GEMM(sgemm_, "SGEMM ", float, blas_type_fp32)
DEFINE_GEMM(dgemm_, "DGEMM ", double, blas_type_fp64)
