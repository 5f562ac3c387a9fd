/* A stand-in for Huawei's libraries. It records each call's arguments, and returns the code that
 * it is told to. It includes none of this project's headers: the prototypes are restated from
 * Huawei's, so that a mistake in ours cannot agree with itself.
 *
 * Compile with any of -DRUNTIME, -DCOMMUNICATORS, -DOPERATORS and -DBARRIER, and with
 * -DCAPABILITY=n, -DHAS_V, -DHAS_VC and -DHAS_CALLBACKS as the release has them. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef uint32_t u32;
typedef uint64_t u64;

extern unsigned char fake_config[4096];
extern u32 fake_result;
extern u32 fake_async_error;
extern _Atomic u32 fake_init_blocks;
u32 fake_record(const char* name, size_t count, const u64* values);

#define RECORD(...) \
  fake_record(__func__, sizeof((u64[]){__VA_ARGS__}) / sizeof(u64), (u64[]){__VA_ARGS__})
#define P(pointer) ((u64)(uintptr_t)(pointer))
/* The communicator always has two ranks. */
#define PAIR(array) ((const u64*)(array))[0], ((const u64*)(array))[1]
#define HANDLE ((void*)0xFEDC000012345678)

#ifdef RUNTIME
char fake_log[1 << 16];
unsigned char fake_config[4096];
u32 fake_result;
u32 fake_async_error;
_Atomic u32 fake_init_blocks;
int fake_acl_result;
int fake_init_result;
static _Thread_local void* context;

u32 fake_record(const char* name, size_t count, const u64* values) {
  if (strlen(fake_log) > sizeof fake_log / 2) fake_log[0] = '\0';
  char* end = fake_log + strlen(fake_log);
  end += snprintf(end, 64, "%s", name);
  for (size_t i = 0; i < count; ++i) end += snprintf(end, 32, " %lu", values[i]);
  snprintf(end, 2, "\n");
  return fake_result;
}

#define ACL(...) (RECORD(__VA_ARGS__), fake_acl_result)

int aclInit(const char* path) { return RECORD(P(path)), fake_init_result; }
int aclFinalize(void) { return ACL(0); }
const char* aclGetRecentErrMsg(void) {
  return fake_result || fake_acl_result ? "EI9999: \xff words" : NULL;
}
const char* aclrtGetSocName(void) { return "Ascend910B4"; }
int aclrtGetDeviceCount(u32* count) { return *count = 2, ACL(0); }
int aclrtSetDevice(int32_t device) { return context = HANDLE, ACL(device); }
int aclrtGetDevice(int32_t* device) { return *device = 0, context ? 0 : 107002; }
int aclrtGetCurrentContext(void** current) { return *current = context, context ? 0 : 107002; }
int aclrtSetCurrentContext(void* current) { return context = current, 0; }
int aclrtCreateStream(void** stream) { return *stream = HANDLE, ACL(0); }
int aclrtDestroyStream(void* stream) { return ACL(P(stream)); }
int aclrtSynchronizeStreamWithTimeout(void* stream, int32_t ms) { return ACL(P(stream), ms > 0); }
int aclrtStreamQuery(void* stream, u32* status) { return *status = 0, stream ? 0 : 100000; }
int aclrtStreamAbort(void* stream) { return RECORD(P(stream)), 0; }
int aclrtMalloc(void** address, size_t bytes, u32 policy) {
  return *address = HANDLE, ACL(bytes, policy);
}
int aclrtFree(void* address) { return ACL(P(address)); }
int aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, u32 kind) {
  return ACL(P(to), room, P(from), bytes, kind);
}
int aclrtCreateEvent(void** event) { return *event = HANDLE, 0; }
int aclrtDestroyEvent(void* event) { return event ? 0 : 100000; }
int aclrtRecordEvent(void* event, void* stream) { return event && stream ? 0 : 100000; }
int aclrtQueryEventStatus(void* event, u32* status) { return *status = 1, event ? 0 : 100000; }
/* An event that says nothing of the failure before it. */
int aclrtSynchronizeEventWithTimeout(void* event, int32_t ms) {
  return event && ms > 0 ? 0 : 107000;
}
#endif

#ifdef COMMUNICATORS
static u32 created(u32 result, const void* config, void** comm) {
  void* current = NULL;
  extern int aclrtGetCurrentContext(void** current);
  if (aclrtGetCurrentContext(&current) != 0) return 15;
  /* Ascend 950 reads the whole struct, whatever size it claims. */
  if (config) memcpy(fake_config, config, sizeof fake_config);
  static _Atomic int under_way;
  if (++under_way > 1) result = 7;
  while (fake_init_blocks) usleep(1000);
  --under_way;
  *comm = HANDLE;
  return result;
}

u32 HcclGetRootInfo(unsigned char* info) {
  for (int i = 0; i < 4108; ++i) info[i] = (unsigned char)(i * 7);
  return RECORD(0);
}
u32 HcclCommInitRootInfo(u32 ranks, const unsigned char* info, u32 rank, void** comm) {
  return created(RECORD(ranks, info[4107], rank), NULL, comm);
}
u32 HcclCommInitRootInfoConfig(u32 ranks, const unsigned char* info, u32 rank, const void* config,
                               void** comm) {
  return created(RECORD(ranks, info[4107], rank, P(config) % 8), config, comm);
}
u32 HcclCommInitClusterInfo(const char* path, u32 rank, void** comm) {
  return created(RECORD(strlen(path), rank), NULL, comm);
}
u32 HcclCommInitAll(u32 count, const int32_t* devices, void** comms) {
  return comms[0] = comms[1] = HANDLE, RECORD(count, devices[0], devices[1]);
}
u32 HcclCommDestroy(void* comm) { return comm ? RECORD(P(comm)) : 0; }
u32 HcclGetRankSize(void* comm, u32* size) { return *size = 2, comm == HANDLE ? 0 : fake_result; }
u32 HcclGetRankId(void* comm, u32* rank) { return *rank = 1, comm == HANDLE ? 0 : fake_result; }
u32 HcclGetCommName(void* comm, char* name) { return memset(name, 'n', 128), RECORD(P(comm)); }
const char* HcclGetErrorString(u32 code) { return code == 4 ? "internal error" : "unknown error"; }
/* Like Ascend 950's, it writes nothing when all is well. */
u32 HcclGetCommAsyncError(void* comm, u32* code) {
  if (fake_async_error) *code = fake_async_error;
  return RECORD(P(comm));
}

u32 HcclSetConfig(u32 key, int32_t value) { return RECORD(key, value); }
u32 HcclGetConfig(u32 key, int32_t* value) { return *value = -7, RECORD(key); }

#ifdef HAS_VC
u32 HcclGroupStart(void) { return RECORD(0); }
u32 HcclGroupEnd(void) { return RECORD(0); }
u32 HcclGroupStatusGet(_Bool* is_in_group) { return *is_in_group = 1, RECORD(0); }
u32 HcclCommSuspend(void* comm) { return RECORD(P(comm)); }
u32 HcclCommResume(void* comm) { return RECORD(P(comm)); }
u32 HcclCommGetStatus(const char* name, u32* status) { return *status = 254, RECORD(strlen(name)); }
u32 HcclCommGetHandleWithName(const char* name, void** comm) {
  return *comm = HANDLE, RECORD(strlen(name));
}
u32 HcclCommWorkingDevNicSet(void* comm, const u32* ranks, const _Bool* backup, u32 count) {
  return RECORD(P(comm), ranks[0], ranks[1], backup[0], backup[1], count);
}
u32 HcclConfigGetInfo(void* comm, u32 type, u32 length, void* info) {
  return memset(info, 'a', length), RECORD(P(comm), type, length);
}
u32 HcclCommSetMemoryRange(void* comm, void* base, size_t size, size_t alignment, u64 flags) {
  return RECORD(P(comm), P(base), size, alignment, flags);
}
u32 HcclCommUnsetMemoryRange(void* comm, void* base) { return RECORD(P(comm), P(base)); }
u32 HcclCommActivateCommMemory(void* comm, void* address, size_t size, size_t offset, void* handle,
                               u64 flags) {
  return RECORD(P(comm), P(address), size, offset, P(handle), flags);
}
u32 HcclCommDeactivateCommMemory(void* comm, void* address) { return RECORD(P(comm), P(address)); }
u32 HcclCommSymWinRegister(void* comm, void* address, u64 size, void** window, u32 flag) {
  return *window = HANDLE, RECORD(P(comm), P(address), size, flag);
}
u32 HcclCommSymWinDeregister(void* window) { return RECORD(P(window)); }
u32 HcclCommSymWinGet(void* comm, void* address, size_t size, void** window, size_t* offset) {
  return *window = HANDLE, *offset = size, RECORD(P(comm), P(address), size);
}
#endif
#ifdef HAS_CALLBACKS
u32 HcclGetRootInfoScalable(unsigned char* info) { return info[4107] = 9, RECORD(0); }
u32 HcclCommInitRootInfoScalable(u32 ranks, u32 roots, const unsigned char* infos, u32 rank,
                                 u32 more_roots, const void* config, void** comm) {
  return created(RECORD(ranks, roots, infos[2 * 4108 - 1], rank, more_roots), config, comm);
}
u32 HcclGroupEnqueueOp(void* comm, const void* call, void* stream, void* function) {
  return RECORD(P(comm), P(call), P(stream), P(function));
}
u32 HcclCommRegCommStateCallback(const char* name, u32 (*callback)(void*, int, void*), void* args) {
  return callback(HANDLE, 3, args), RECORD(strlen(name));
}
#endif

#ifdef CAPABILITY
u32 HcclGetCommConfigCapability(void) { return CAPABILITY; }
u32 HcclCommInitClusterInfoConfig(const char* path, u32 rank, void* config, void** comm) {
  return created(RECORD(strlen(path), rank), config, comm);
}
u32 HcclCreateSubCommConfig(void** parent, u32 count, const u32* ranks, u64 id, u32 rank,
                            void* config, void** comm) {
  return created(RECORD(P(*parent), count, ranks[0], ranks[1], id, rank), config, comm);
}
#endif
#endif

#ifdef BARRIER
u32 HcclBarrier(void* comm, void* stream) { return RECORD(P(comm), P(stream)); }
#endif

#ifdef OPERATORS
#define ON void *comm, void *stream
#define END P(comm), P(stream)

u32 HcclAllReduce(void* send, void* recv, u64 count, u32 type, u32 op, ON) {
  return RECORD(P(send), P(recv), count, type, op, END);
}
u32 HcclBroadcast(void* buffer, u64 count, u32 type, u32 root, ON) {
  return RECORD(P(buffer), count, type, root, END);
}
u32 HcclReduce(void* send, void* recv, u64 count, u32 type, u32 op, u32 root, ON) {
  return RECORD(P(send), P(recv), count, type, op, root, END);
}
u32 HcclAllGather(void* send, void* recv, u64 count, u32 type, ON) {
  return RECORD(P(send), P(recv), count, type, END);
}
u32 HcclReduceScatter(void* send, void* recv, u64 count, u32 type, u32 op, ON) {
  return RECORD(P(send), P(recv), count, type, op, END);
}
u32 HcclScatter(void* send, void* recv, u64 count, u32 type, u32 root, ON) {
  return RECORD(P(send), P(recv), count, type, root, END);
}
u32 HcclAlltoAll(const void* send, u64 send_count, u32 send_type, const void* recv, u64 recv_count,
                 u32 recv_type, ON) {
  return RECORD(P(send), send_count, send_type, P(recv), recv_count, recv_type, END);
}
u32 HcclAlltoAllV(const void* send, const void* send_counts, const void* send_displs, u32 send_type,
                  const void* recv, const void* recv_counts, const void* recv_displs, u32 recv_type,
                  ON) {
  return RECORD(P(send), PAIR(send_counts), PAIR(send_displs), send_type, P(recv),
                PAIR(recv_counts), PAIR(recv_displs), recv_type, END);
}
u32 HcclSend(void* send, u64 count, u32 type, u32 peer, ON) {
  return RECORD(P(send), count, type, peer, END);
}
u32 HcclRecv(void* recv, u64 count, u32 type, u32 peer, ON) {
  return RECORD(P(recv), count, type, peer, END);
}

/* An item is 32 bytes: a u32 and padding, a pointer, a u64, and two u32. */
#define ITEM(words) (u32)(words)[0], (words)[1], (words)[2], (u32)(words)[3], (words)[3] >> 32
u32 HcclBatchSendRecv(const u64* items, u32 count, ON) {
  return RECORD(ITEM(items), ITEM(items + 4), count, END);
}

#ifdef HAS_V
u32 HcclAllGatherV(void* send, u64 count, void* recv, const void* counts, const void* displs,
                   u32 type, ON) {
  return RECORD(P(send), count, P(recv), PAIR(counts), PAIR(displs), type, END);
}
u32 HcclReduceScatterV(void* send, const void* counts, const void* displs, void* recv, u64 count,
                       u32 type, u32 op, ON) {
  return RECORD(P(send), PAIR(counts), PAIR(displs), P(recv), count, type, op, END);
}
#endif
#ifdef HAS_VC
u32 HcclAlltoAllVC(const void* send, const void* matrix, u32 send_type, const void* recv,
                   u32 recv_type, ON) {
  return RECORD(P(send), PAIR(matrix), PAIR((const u64*)matrix + 2), send_type, P(recv), recv_type,
                END);
}
#endif
#endif
