/* Devices, memory, streams and events. No memory call waits for a stream. */
#ifndef HCCL4PY_ACL_RT_H
#define HCCL4PY_ACL_RT_H

#include "acl_base.h"

typedef enum aclrtMemcpyKind HCCL4PY_ENUM_BASE {
  ACL_MEMCPY_HOST_TO_HOST = 0,
  ACL_MEMCPY_HOST_TO_DEVICE = 1,
  ACL_MEMCPY_DEVICE_TO_HOST = 2,
  ACL_MEMCPY_DEVICE_TO_DEVICE = 3,
  ACL_MEMCPY_DEFAULT = 4,
  ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE = 5,
  ACL_MEMCPY_INNER_DEVICE_TO_DEVICE = 6,
  ACL_MEMCPY_INTER_DEVICE_TO_DEVICE = 7
} aclrtMemcpyKind;

typedef enum aclrtMemMallocPolicy HCCL4PY_ENUM_BASE {
  ACL_MEM_MALLOC_HUGE_FIRST = 0,
  ACL_MEM_MALLOC_HUGE_ONLY = 1,
  ACL_MEM_MALLOC_NORMAL_ONLY = 2,
  ACL_MEM_MALLOC_HUGE_FIRST_P2P = 3,
  ACL_MEM_MALLOC_HUGE_ONLY_P2P = 4,
  ACL_MEM_MALLOC_NORMAL_ONLY_P2P = 5,
  ACL_MEM_MALLOC_HUGE1G_ONLY = 6,
  ACL_MEM_MALLOC_HUGE1G_ONLY_P2P = 7,
  ACL_MEM_TYPE_LOW_BAND_WIDTH = 0x100,
  ACL_MEM_TYPE_HIGH_BAND_WIDTH = 0x1000
} aclrtMemMallocPolicy;

/* "Complete" is 0 for a stream and 1 for an event. */
typedef enum aclrtStreamStatus HCCL4PY_ENUM_BASE {
  ACL_STREAM_STATUS_COMPLETE = 0,
  ACL_STREAM_STATUS_NOT_READY = 1,
  ACL_STREAM_STATUS_RESERVED = 0xFFFF
} aclrtStreamStatus;

typedef enum aclrtEventRecordedStatus HCCL4PY_ENUM_BASE {
  ACL_EVENT_RECORDED_STATUS_NOT_READY = 0,
  ACL_EVENT_RECORDED_STATUS_COMPLETE = 1
} aclrtEventRecordedStatus;

#define ACL_EVENT_SYNC 0x1u
#define ACL_EVENT_CAPTURE_STREAM_PROGRESS 0x2u
#define ACL_EVENT_TIME_LINE 0x8u
#define ACL_CONTINUE_ON_FAILURE 0u
#define ACL_STOP_ON_FAILURE 1u

typedef enum aclrtMemLocationType HCCL4PY_ENUM_BASE {
  ACL_MEM_LOCATION_TYPE_HOST = 0,
  ACL_MEM_LOCATION_TYPE_DEVICE = 1,
  ACL_MEM_LOCATION_TYPE_UNREGISTERED = 2
} aclrtMemLocationType;

typedef struct aclrtMemLocation {
  uint32_t id;
  aclrtMemLocationType type;
} aclrtMemLocation;

typedef struct aclrtPtrAttributes {
  aclrtMemLocation location;
  uint32_t pageSize;
  uint32_t rsv[4];
} aclrtPtrAttributes;

typedef enum aclrtMemAttr HCCL4PY_ENUM_BASE {
  ACL_DDR_MEM = 0,
  ACL_HBM_MEM = 1,
  ACL_DDR_MEM_HUGE = 2,
  ACL_DDR_MEM_NORMAL = 3,
  ACL_HBM_MEM_HUGE = 4,
  ACL_HBM_MEM_NORMAL = 5
} aclrtMemAttr;

typedef enum aclrtMemHandleType HCCL4PY_ENUM_BASE {
  ACL_MEM_HANDLE_TYPE_NONE = 0
} aclrtMemHandleType;

typedef enum aclrtMemAllocationType HCCL4PY_ENUM_BASE {
  ACL_MEM_ALLOCATION_TYPE_PINNED = 0
} aclrtMemAllocationType;

typedef struct aclrtPhysicalMemProp {
  aclrtMemHandleType handleType;
  aclrtMemAllocationType allocationType;
  aclrtMemAttr memAttr;
  aclrtMemLocation location;
  uint64_t reserve;
} aclrtPhysicalMemProp;

typedef enum aclrtMemGranularityOptions HCCL4PY_ENUM_BASE {
  ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM = 0,
  ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED = 1,
  ACL_RT_MEM_ALLOC_GRANULARITY_UNDEF = 0xFFFF
} aclrtMemGranularityOptions;

typedef enum aclrtFloatOverflowMode HCCL4PY_ENUM_BASE {
  ACL_RT_OVERFLOW_MODE_SATURATION = 0,
  ACL_RT_OVERFLOW_MODE_INFNAN = 1,
  ACL_RT_OVERFLOW_MODE_UNDEF = 2
} aclrtFloatOverflowMode;

typedef enum aclrtRunMode HCCL4PY_ENUM_BASE { ACL_DEVICE = 0, ACL_HOST = 1 } aclrtRunMode;

typedef enum aclrtLastErrLevel HCCL4PY_ENUM_BASE { ACL_RT_THREAD_LEVEL = 0 } aclrtLastErrLevel;

typedef enum aclrtHostRegisterType HCCL4PY_ENUM_BASE {
  ACL_HOST_REGISTER_MAPPED = 0
} aclrtHostRegisterType;

typedef enum aclrtEventWaitStatus HCCL4PY_ENUM_BASE {
  ACL_EVENT_WAIT_STATUS_COMPLETE = 0,
  ACL_EVENT_WAIT_STATUS_NOT_READY = 1,
  ACL_EVENT_WAIT_STATUS_RESERVED = 0xFFFF
} aclrtEventWaitStatus;

typedef void* aclmdlRI;
typedef enum aclmdlRICaptureStatus HCCL4PY_ENUM_BASE {
  ACL_MODEL_RI_CAPTURE_STATUS_NONE = 0,
  ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE = 1,
  ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED = 2
} aclmdlRICaptureStatus;

#define ACL_STREAM_FAST_LAUNCH 0x1u
#define ACL_STREAM_FAST_SYNC 0x2u

/* The current device and context belong to the calling thread. */
HCCL4PY_API aclError aclrtGetDeviceCount(uint32_t* count);
HCCL4PY_API aclError aclrtSetDevice(int32_t deviceId);
HCCL4PY_API aclError aclrtGetDevice(int32_t* deviceId);
HCCL4PY_API aclError aclrtResetDevice(int32_t deviceId);
HCCL4PY_API aclError aclrtResetDeviceForce(int32_t deviceId);
HCCL4PY_API aclError aclrtSynchronizeDevice(void);
HCCL4PY_API aclError aclrtGetRunMode(aclrtRunMode* runMode);
/* Returns and clears the code of this thread's last failed runtime call. */
HCCL4PY_API aclError aclrtGetLastError(aclrtLastErrLevel level);
/* On the host engine, the contexts of one device share their streams and memory. */
HCCL4PY_API aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId);
HCCL4PY_API aclError aclrtDestroyContext(aclrtContext context);
HCCL4PY_API aclError aclrtGetCurrentContext(aclrtContext* context);
HCCL4PY_API aclError aclrtSetCurrentContext(aclrtContext context);
HCCL4PY_API aclError aclrtSetDeviceSatMode(aclrtFloatOverflowMode mode);

HCCL4PY_API aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy policy);
HCCL4PY_API aclError aclrtMallocAlign32(void** devPtr, size_t size, aclrtMemMallocPolicy policy);
HCCL4PY_API aclError aclrtHostRegister(void* ptr, uint64_t size, aclrtHostRegisterType type,
                                       void** devPtr);
HCCL4PY_API aclError aclrtHostUnregister(void* ptr);
HCCL4PY_API aclError aclrtFree(void* devPtr);
HCCL4PY_API aclError aclrtMallocHost(void** hostPtr, size_t size);
HCCL4PY_API aclError aclrtFreeHost(void* hostPtr);
HCCL4PY_API aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count,
                                 aclrtMemcpyKind kind);
HCCL4PY_API aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                                      aclrtMemcpyKind kind, aclrtStream stream);
HCCL4PY_API aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count);
HCCL4PY_API aclError aclrtMemsetAsync(void* devPtr, size_t maxCount, int32_t value, size_t count,
                                      aclrtStream stream);
HCCL4PY_API aclError aclrtPointerGetAttributes(const void* ptr, aclrtPtrAttributes* attributes);
HCCL4PY_API aclError aclrtGetMemInfo(aclrtMemAttr attr, size_t* freeBytes, size_t* totalBytes);

/* A NULL stream is the device's default stream. Time-outs are in ms; -1 waits for ever. */
HCCL4PY_API aclError aclrtCreateStream(aclrtStream* stream);
/* The priority and the flags are hints, which the host engine has no use for. */
HCCL4PY_API aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t priority,
                                                 uint32_t flag);
/* The host engine has no graphs, so no stream is ever being captured. */
HCCL4PY_API aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status,
                                            aclmdlRI* model);
HCCL4PY_API aclError aclrtDestroyStream(aclrtStream stream);
HCCL4PY_API aclError aclrtDestroyStreamForce(aclrtStream stream);
HCCL4PY_API aclError aclrtCtxGetCurrentDefaultStream(aclrtStream* stream);
HCCL4PY_API aclError aclrtSynchronizeStream(aclrtStream stream);
HCCL4PY_API aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout);
HCCL4PY_API aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus* status);
HCCL4PY_API aclError aclrtStreamAbort(aclrtStream stream);
HCCL4PY_API aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode);

HCCL4PY_API aclError aclrtCreateEvent(aclrtEvent* event);
HCCL4PY_API aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t flag);
HCCL4PY_API aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag);
HCCL4PY_API aclError aclrtDestroyEvent(aclrtEvent event);
HCCL4PY_API aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);
HCCL4PY_API aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream);
HCCL4PY_API aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event);
HCCL4PY_API aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status);
/* Whether every aclrtStreamWaitEvent on the event is over. */
HCCL4PY_API aclError aclrtQueryEventWaitStatus(aclrtEvent event, aclrtEventWaitStatus* status);
/* Seconds after which a later aclrtStreamWaitEvent fails; 0 for never. */
HCCL4PY_API aclError aclrtSetOpWaitTimeout(uint32_t timeout);
HCCL4PY_API aclError aclrtSynchronizeEvent(aclrtEvent event);
HCCL4PY_API aclError aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t timeout);
HCCL4PY_API aclError aclrtEventElapsedTime(float* ms, aclrtEvent start, aclrtEvent end);

/* The host engine exports these so that programs link; each returns
 * ACL_ERROR_RT_FEATURE_NOT_SUPPORT. */
HCCL4PY_API aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp* prop,
                                                      aclrtMemGranularityOptions option,
                                                      size_t* granularity);
HCCL4PY_API aclError aclrtReserveMemAddress(void** address, size_t size, size_t alignment,
                                            void* expected, uint64_t flags);
HCCL4PY_API aclError aclrtReleaseMemAddress(void* address);
HCCL4PY_API aclError aclrtMallocPhysical(aclrtDrvMemHandle* handle, size_t size,
                                         const aclrtPhysicalMemProp* prop, uint64_t flags);
HCCL4PY_API aclError aclrtFreePhysical(aclrtDrvMemHandle handle);
HCCL4PY_API aclError aclrtMapMem(void* address, size_t size, size_t offset,
                                 aclrtDrvMemHandle handle, uint64_t flags);
HCCL4PY_API aclError aclrtUnmapMem(void* address);

#endif
