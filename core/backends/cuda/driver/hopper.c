#include "backends/cuda/driver/hopper.h"
#include "backends/cuda/driver/driver.h"

tp_status tp_cuda_map_encode(tp_device device, const tp_cuda_boxes *boxes, void *map) {
    TP_ON_DEVICE(device);
    int row_bytes = boxes->box_width * boxes->size;
    CUtensorMapDataType type = boxes->size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                               : boxes->size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                  : CU_TENSOR_MAP_DATA_TYPE_FLOAT32; /* as box_add takes them */
    CUtensorMapSwizzle swizzle = row_bytes == 16   ? CU_TENSOR_MAP_SWIZZLE_NONE
                                 : row_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                 : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                   : CU_TENSOR_MAP_SWIZZLE_128B;
    cuuint64_t sizes[] = {(cuuint64_t)boxes->width, (cuuint64_t)boxes->height, (cuuint64_t)boxes->planes[0],
                          (cuuint64_t)boxes->planes[1]};
    cuuint64_t strides[] = {(cuuint64_t)(boxes->stride * boxes->size),
                            (cuuint64_t)(boxes->plane_strides[0] * boxes->size),
                            (cuuint64_t)(boxes->plane_strides[1] * boxes->size)};
    cuuint32_t box[] = {(cuuint32_t)boxes->box_width, (cuuint32_t)boxes->box_height, 1, 1}, steps[] = {1, 1, 1, 1};
    return TP_DRIVER(cuTensorMapEncodeTiled, map, type, boxes->planes[0] ? 4 : 2, boxes->data, sizes, strides, box,
                     steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

tp_status tp_cuda_resident_clusters(const tp_module *module, int blocks, int *clusters) {
    const tp_cuda_function *function = module->function;
    TP_ON_DEVICE(function->device);
    CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                 .value.clusterDim = {(unsigned)blocks, 1, 1}};
    CUlaunchConfig config = {.gridDimX = (unsigned)(blocks * tp_cuda_target_of(function->device)->sm_count),
                             .gridDimY = 1,
                             .gridDimZ = 1,
                             .blockDimX = (unsigned)module->threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = (unsigned)module->shared_bytes,
                             .attrs = &cluster,
                             .numAttrs = 1};
    return TP_DRIVER(cuOccupancyMaxActiveClusters, clusters, function->handle, &config);
}

static int attribute(int index, CUdevice_attribute which) {
    CUdevice handle = 0;
    int value = 0;
    return tp_driver.cuDeviceGet(&handle, index) || tp_driver.cuDeviceGetAttribute(&value, which, handle) ? 0 : value;
}

int tp_cuda_shared_limit(int arch) {
    for (int i = 0, count = tp_device_count("cuda"); i < count; i++) {
        int major = attribute(i, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        if (10 * major + attribute(i, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) == arch)
            return attribute(i, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    }
    return 0;
}
