/* The host's time for mlp_up_launch, against a bare cuLaunchKernelEx of the same kernel, attributes and
 * parameters. The launcher is included as source so that the bare side can borrow a finished plan. */
#define _POSIX_C_SOURCE 199309L

#include <stdio.h>
#include <time.h>

#include "mlp_up.c"

#ifdef LIBRARY
typedef mlp_up_library mlp_up_kernel;
#define PRODUCT(kernel) kernel, mlp_up_product_mlp_up
#else
#define PRODUCT(kernel) kernel
#endif

/* A burst is short enough that no launch waits for room in the GPU's queue. */
enum { M = 256, N = 256, K = 64, BURST = 100, ROUNDS = 301, BUFFERS = 8 };
enum { BARE, GENERATED, PLANNING, SIDES };

static void check(int status)
{
    if (status == mlp_up_ok) return;
    fprintf(stderr, "error: %s\n", mlp_up_error_string(status));
    exit(EXIT_FAILURE);
}

static void *zeros(size_t elements)
{
    CUdeviceptr address;
    check(cuMemAlloc(&address, 2 * elements));
    check(cuMemsetD8Async(address, 0, 2 * elements, NULL));
    return (void *)(uintptr_t)address;
}

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

static int ascending(const void *x, const void *y)
{
    return (*(const double *)x > *(const double *)y) - (*(const double *)x < *(const double *)y);
}

static void report(const char *label, double *times)
{
    qsort(times, ROUNDS, sizeof *times, ascending);
    printf("%-26s %6.2f us  (quartiles %.2f, %.2f)\n", label, times[ROUNDS / 2], times[ROUNDS / 4], times[3 * ROUNDS / 4]);
}

int main(void)
{
    static struct plan finished, scratch;
    static double times[SIDES][ROUNDS], overheads[ROUNDS];
    CUdevice device;
    CUcontext context;
    mlp_up_kernel *kernel;
    check(cuInit(0));
    check(cuDeviceGet(&device, 0));
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxSetCurrent(context));
    check(mlp_up_load(&kernel));

    /* The generated side gets other pointers on every call. */
    mlp_up_args args[BUFFERS];
    for (int i = 0; i < BUFFERS; ++i) {
        args[i] = (mlp_up_args){
            .m = M, .n = N, .k = K, .a.data = zeros(M * K), .b.data = zeros(K * N), .out.data = zeros(M * N),
            .operands.alpha = 1, .operands.bias.data = zeros(N)};
    }
    make_plan(&finished, PRODUCT(kernel), &args[0]);
    check(finished.status);
    if (finished.step_count != 1) return fputs("error: the problem takes several launches\n", stderr), EXIT_FAILURE;
    struct step *step = &finished.steps[0];
    CUlaunchAttribute attributes[2];
    const CUlaunchConfig config = configure(&functions[step->function], step->grid, step->programmatic, attributes);
    const CUfunction entry = kernel->entries[step->function];

    for (int round = 0; round < ROUNDS; ++round) {
        for (int turn = 0; turn < SIDES; ++turn) {
            const int side = (turn + round) % SIDES; /* no side is always first */
            check(cuCtxSynchronize());
            const double start = microseconds();
            for (int i = 0; i < BURST; ++i) {
                if (side == BARE) check(cuLaunchKernelEx(&config, entry, step->parameters, NULL));
                else if (side == GENERATED) check(mlp_up_launch(PRODUCT(kernel), &args[i % BUFFERS], NULL, 0, NULL));
                else make_plan(&scratch, PRODUCT(kernel), &args[i % BUFFERS]);
            }
            times[side][round] = (microseconds() - start) / BURST;
        }
        overheads[round] = times[GENERATED][round] - times[BARE][round];
    }
    check(scratch.status);
    check(cuCtxSynchronize());
    check(mlp_up_unload(kernel));

    printf("Host time for one launch: medians of %d bursts of %d\n", ROUNDS, BURST);
    report("bare cuLaunchKernelEx", times[BARE]);
    report("mlp_up_launch", times[GENERATED]);
    report("overhead", overheads);
    report("planning and tensor maps", times[PLANNING]);
    return EXIT_SUCCESS;
}
