/* A libcuda.so.1 with no GPU behind it. It holds calls to the real driver's documented rules, and
 * records those that define a launch. Device memory is host memory, and kernels do not run. */
#include <cuda.h>
#include <elf.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds) if (!(holds)) return CUDA_ERROR_INVALID_VALUE
#define NEED_LIVE(context) \
    if (!id_of(context)) return (context) ? CUDA_ERROR_CONTEXT_IS_DESTROYED : CUDA_ERROR_INVALID_CONTEXT
#define NEED_CONTEXT() NEED_LIVE(contexts[depth])
#define GIVE(result, value) return *(result) = (value), CUDA_SUCCESS

enum { SM_COUNT = 132, PLAIN_SHARED_BYTES = 49152, MOST_PARAMETERS = 128, REUSED_CONTEXT = 0xCC };

/* ---- What tests read and set ---- */

int stand_in_cuda = CUDA_VERSION;
int stand_in_major = 9, stand_in_minor = 0, stand_in_shared_bytes = 232448;
int stand_in_capture = 0; /* the id of a capture that every stream is in */
int stand_in_launch_status = 0, stand_in_load_status = 0;
_Atomic int stand_in_modules = 0; /* loaded, and not unloaded */
_Atomic int stand_in_context_calls = 0; /* that ask which context is current, or change it */
/* Of the context whose handle is REUSED_CONTEXT: 0 destroys it, and a new number makes another. */
int stand_in_reused_id = 1;

/* If set, this runs each launch. A parameter of 128 bytes is a `struct map`. */
int (*stand_in_run)(const void *image, const char *symbol, const unsigned *geometry, void **parameters, const int *bytes);

static _Thread_local char record[1 << 16];
static _Thread_local size_t record_length;

/* The thread's calls since it last asked. */
const char *stand_in_take_record(void)
{
    record[record_length] = 0;
    record_length = 0;
    return record;
}

static void note(const char *format, ...)
{
    if (record_length > sizeof record - 1024) return;
    va_list arguments;
    va_start(arguments, format);
    record_length += vsnprintf(record + record_length, 1024, format, arguments);
    va_end(arguments);
}

/* ---- Devices and contexts ---- */

static _Thread_local CUcontext contexts[16];
static _Thread_local int depth;

static size_t id_of(CUcontext context) { return (size_t)context == REUSED_CONTEXT ? stand_in_reused_id : (size_t)context; }

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { GIVE(version, stand_in_cuda); }
CUresult cuGetErrorString(CUresult status, const char **text) { GIVE(text, "the driver's own words"); }
CUresult cuDeviceGetCount(int *count) { GIVE(count, 1); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { CHECK(ordinal == 0); GIVE(device, 0); }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { strncpy(name, "Stand-in", size); return 0; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { GIVE(bytes, (size_t)80 << 30); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { GIVE(context, (CUcontext)0xC0); }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { ++stand_in_context_calls; GIVE(context, contexts[depth]); }
CUresult cuCtxSetCurrent(CUcontext context) { GIVE(&contexts[depth], context); }
CUresult cuCtxPopCurrent(CUcontext *context) { CHECK(depth > 0); GIVE(context, contexts[depth--]); }
CUresult cuCtxGetDevice(CUdevice *device) { NEED_CONTEXT(); GIVE(device, 0); }
CUresult cuCtxSynchronize(void) { NEED_CONTEXT(); return CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context)
{
    ++stand_in_context_calls;
    CHECK(id_of(context) && depth < 15);
    GIVE(&contexts[++depth], context);
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
    ++stand_in_context_calls;
    if (!context) context = contexts[depth];
    NEED_LIVE(context);
    GIVE(id, id_of(context));
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: GIVE(value, stand_in_major);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: GIVE(value, stand_in_minor);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: GIVE(value, stand_in_shared_bytes);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: GIVE(value, SM_COUNT);
    default: GIVE(value, 1 << 20);
    }
}

/* ---- Streams and events: all work is done at once ---- */

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { NEED_CONTEXT(); GIVE(stream, (CUstream)0x50); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { GIVE(status, !!stand_in_capture); }
CUresult cuStreamGetId(CUstream stream, unsigned long long *id) { GIVE(id, (size_t)stream); }
CUresult cuStreamSynchronize(CUstream stream) { NEED_CONTEXT(); return CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { return CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent *event, unsigned flags) { NEED_CONTEXT(); GIVE(event, (CUevent)0xE0); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent event) { return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent event) { return CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return CUDA_SUCCESS; }

/* The revisions that CUDA 12.0 has. */
#undef cuEventElapsedTime
#undef cuStreamGetCaptureInfo_v2
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) { GIVE(milliseconds, 250); }

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **dependencies, size_t *count)
{
    *id = stand_in_capture;
    if (graph) *graph = (CUgraph)(size_t)stand_in_capture;
    return cuStreamIsCapturing(stream, status);
}

/* A graph dies as soon as it has taken over a user object. */
struct CUuserObject_st { CUhostFn destroy; void *argument; };

CUresult cuUserObjectCreate(CUuserObject *object, void *argument, CUhostFn destroy, unsigned count, unsigned flags)
{
    static struct CUuserObject_st made;
    CHECK(count == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    made = (struct CUuserObject_st){destroy, argument};
    GIVE(object, &made);
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags)
{
    CHECK(graph == (CUgraph)(size_t)stand_in_capture && count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE);
    object->destroy(object->argument);
    return CUDA_SUCCESS;
}

/* ---- Memory ---- */

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes)
{
    NEED_CONTEXT();
    CHECK(bytes > 0);
    return posix_memalign((void **)address, 256, bytes) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) { free((void *)address); return CUDA_SUCCESS; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) { memcpy((void *)to, from, bytes); return 0; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) { memcpy(to, (void *)from, bytes); return 0; }
CUresult cuPointerGetAttribute(void *device, CUpointer_attribute key, CUdeviceptr address) { GIVE((int *)device, 0); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    NEED_CONTEXT();
    memcpy((void *)to, (void *)from, bytes);
    return CUDA_SUCCESS;
}

/* Only recorded, since tests make addresses up. */
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t bytes, CUstream stream)
{
    NEED_CONTEXT();
    note("memset %#llx to %d, %zu bytes, stream %zu\n", address, byte, bytes, (size_t)stream);
    return CUDA_SUCCESS;
}

/* ---- Modules ---- */

struct CUfunc_st {
    char symbol[256];
    const void *image;
    CUcontext context;
    int shared_limit, parameter_count, parameter_bytes[MOST_PARAMETERS];
};

/* A module is its image, which every caller here keeps alive. */
CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    NEED_CONTEXT();
    if (memcmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
    if (stand_in_load_status) return stand_in_load_status;
    ++stand_in_modules;
    GIVE(module, (CUmodule)image);
}

CUresult cuModuleUnload(CUmodule module) { NEED_CONTEXT(); --stand_in_modules; return CUDA_SUCCESS; }

/* A kernel's .nv.info section is a list of attributes, among them one for each parameter. */
static void read_parameters(CUfunction function, const unsigned char *at, const unsigned char *end)
{
    enum { FORMAT_WITH_PAYLOAD = 4, PARAMETER_INFO = 0x17 };
    while (at < end) {
        const uint16_t *halves = (const uint16_t *)at;
        if (at[1] == PARAMETER_INFO) {
            function->parameter_bytes[halves[4]] = halves[7] >> 2;
            ++function->parameter_count;
        }
        at += 4 + (at[0] == FORMAT_WITH_PAYLOAD ? halves[1] : 0);
    }
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *symbol)
{
    NEED_CONTEXT();
    const unsigned char *image = (const unsigned char *)module;
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff);
    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; ++section) {
        const char *name = (const char *)image + sections[header->e_shstrndx].sh_offset + section->sh_name;
        if (strncmp(name, ".nv.info.", 9) || strcmp(name + 9, symbol)) continue;
        CUfunction found = calloc(1, sizeof *found);
        snprintf(found->symbol, sizeof found->symbol, "%s", symbol);
        found->image = image;
        found->context = contexts[depth];
        found->shared_limit = PLAIN_SHARED_BYTES;
        read_parameters(found, image + section->sh_offset, image + section->sh_offset + section->sh_size);
        GIVE(function, found);
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
{
    CHECK(attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    GIVE(value, 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
    CHECK(stand_in_shared_bytes > PLAIN_SHARED_BYTES);
    CHECK(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= stand_in_shared_bytes);
    GIVE(&function->shared_limit, value);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared)
{
    const int by_threads = 2048 / threads, by_memory = (stand_in_shared_bytes + 1024) / (shared + 1024);
    GIVE(blocks, shared > function->shared_limit ? 0 : by_threads < by_memory ? by_threads : by_memory);
}

/* Two fewer than would follow from the SM count, so that a launcher cannot get by without asking. */
CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction function, const CUlaunchConfig *config)
{
    CHECK(stand_in_major >= 9);
    CHECK(config->numAttrs == 1 && config->attrs->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    CHECK(config->sharedMemBytes <= function->shared_limit);
    const CUlaunchAttributeValue *value = &config->attrs->value;
    GIVE(clusters, SM_COUNT / (value->clusterDim.x * value->clusterDim.y * value->clusterDim.z) - 2);
}

/* ---- Tensor maps and launches ---- */

struct map {
    uint64_t address, sizes[5], strides[5];
    uint16_t box[5], type, rank, swizzle, promotion;
};

CUresult cuTensorMapReplaceAddress(CUtensorMap *opaque, void *address)
{
    NEED_CONTEXT();
    CHECK((size_t)opaque % 64 == 0 && ((struct map *)opaque)->rank && address && (size_t)address % 16 == 0);
    GIVE(&((struct map *)opaque)->address, (size_t)address);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *opaque, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill)
{
    static const int element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4};
    CHECK(stand_in_major >= 9 && type < 12 && rank >= 1 && rank <= 5 && !interleave && !fill);
    const int box_bytes = box[0] * element_bytes[type];
    CHECK(box_bytes % 16 == 0 && (!swizzle || box_bytes <= 16 << swizzle));
    struct map *map = memset((void *)opaque, 0, sizeof *opaque);
    map->type = type, map->rank = rank, map->swizzle = swizzle, map->promotion = promotion;
    for (int axis = 0; axis < rank; ++axis) {
        map->sizes[axis] = sizes[axis], map->box[axis] = box[axis];
        map->strides[axis] = axis ? strides[axis - 1] : 0;
        CHECK(sizes[axis] >= 1 && sizes[axis] <= 1ull << 32 && box[axis] >= 1 && box[axis] <= 256);
        CHECK(map->strides[axis] % 16 == 0 && map->strides[axis] < 1ull << 40 && element_strides[axis] == 1);
    }
    return cuTensorMapReplaceAddress(opaque, address);
}

static void note_parameter(const void *value, int bytes)
{
    if (bytes != sizeof(CUtensorMap)) {
        uint64_t bits = 0;
        memcpy(&bits, value, bytes);
        note("  %#lx\n", bits);
        return;
    }
    const struct map *map = value;
    note("  map %#lx, type %d, swizzle %d, promotion %d", map->address, map->type, map->swizzle, map->promotion);
    for (int axis = 0; axis < map->rank; ++axis)
        note(", %lu by %lu in %d", map->sizes[axis], map->strides[axis], map->box[axis]);
    note("\n");
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra)
{
    NEED_CONTEXT();
    if (function->context != contexts[depth]) return CUDA_ERROR_INVALID_HANDLE;
    CHECK(stand_in_major >= 9 || !config->numAttrs);
    CHECK(!extra && config->sharedMemBytes <= function->shared_limit);
    CHECK(config->gridDimX - 1 < INT32_MAX && config->gridDimY - 1 < 65535 && config->gridDimZ - 1 < 65535);
    note("launch %s, grid %u %u %u, block %u %u %u, shared %u, stream %zu", function->symbol, config->gridDimX,
         config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY, config->blockDimZ,
         config->sharedMemBytes, (size_t)config->hStream);
    unsigned geometry[] = {config->gridDimX, config->blockDimX, 1, config->sharedMemBytes, 0};
    for (const CUlaunchAttribute *each = config->attrs; each < config->attrs + config->numAttrs; ++each) {
        if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
            const unsigned x = each->value.clusterDim.x, y = each->value.clusterDim.y, z = each->value.clusterDim.z;
            CHECK(config->gridDimX % x == 0 && config->gridDimY % y == 0 && config->gridDimZ % z == 0);
            note(", cluster %u %u %u", x, y, z);
            geometry[2] = x;
        } else {
            CHECK(each->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
            note(", programmatic %d", each->value.programmaticStreamSerializationAllowed);
            geometry[4] = 1;
        }
    }
    note("\n");
    for (int index = 0; index < function->parameter_count; ++index)
        note_parameter(parameters[index], function->parameter_bytes[index]);
    if (stand_in_run) return stand_in_run(function->image, function->symbol, geometry, parameters, function->parameter_bytes);
    return stand_in_launch_status;
}

/* ---- How cuda.bindings finds everything above ---- */

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status)
{
    /* cuda.h renames some functions, as cuMemAlloc to cuMemAlloc_v2, but they are asked for by the old name. */
#define OFFER(entry) if (!strcmp(name, #entry) && version <= stand_in_cuda) GIVE(function, entry)
    if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
    OFFER(cuInit); OFFER(cuDriverGetVersion); OFFER(cuDeviceGetCount); OFFER(cuDeviceGet); OFFER(cuDeviceGetName);
    OFFER(cuDeviceTotalMem); OFFER(cuDeviceGetAttribute); OFFER(cuDevicePrimaryCtxRetain); OFFER(cuCtxGetCurrent);
    OFFER(cuCtxSetCurrent); OFFER(cuCtxPushCurrent); OFFER(cuCtxPopCurrent); OFFER(cuCtxGetDevice);
    OFFER(cuCtxGetId); OFFER(cuCtxSynchronize); OFFER(cuThreadExchangeStreamCaptureMode);
    OFFER(cuStreamIsCapturing); OFFER(cuStreamGetId); OFFER(cuStreamSynchronize); OFFER(cuStreamWaitEvent);
    OFFER(cuEventCreate); OFFER(cuEventRecord); OFFER(cuEventQuery); OFFER(cuEventDestroy); OFFER(cuMemAlloc);
    OFFER(cuMemFree); OFFER(cuPointerGetAttribute); OFFER(cuMemcpyAsync); OFFER(cuMemsetD8Async);
    OFFER(cuModuleLoadData); OFFER(cuModuleGetFunction); OFFER(cuFuncSetAttribute);
    OFFER(cuFuncGetAttribute); OFFER(cuEventSynchronize); OFFER(cuStreamCreate);
    OFFER(cuOccupancyMaxActiveBlocksPerMultiprocessor); OFFER(cuOccupancyMaxActiveClusters);
    OFFER(cuTensorMapReplaceAddress); OFFER(cuTensorMapEncodeTiled); OFFER(cuLaunchKernelEx); OFFER(cuGetProcAddress);
    if (status) *status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    GIVE(function, NULL);
}
