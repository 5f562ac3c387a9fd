/* Calls that only the host engine has. A program must be right without them. */
#ifndef HCCL4PY_HOST_H
#define HCCL4PY_HOST_H

#include "../acl/acl_base.h"
#include "../hccl/hccl_types.h"

/* The chip being rehearsed: "a2", "a3", "950", or "" for none. NULL if HCCL4PY_CHIP is bad. */
HCCL4PY_API const char* Hccl4pyGetChip(void);

/* Whether the chip ("" for the plain engine) takes this type in the operator named as in Python,
 * such as "all_reduce". op counts only where the operator reduces. */
HCCL4PY_API HcclResult Hccl4pyCheckSupport(const char* chip, const char* operatorName,
                                           HcclDataType dataType, HcclReduceOp op);

typedef struct Hccl4pyTableFacts {
  uint32_t rankCount;
  uint32_t serverCount;
  uint32_t deviceId;  /* Of the rank that was asked about. */
  uint32_t localRank; /* Its place on its server. */
} Hccl4pyTableFacts;

/* Judges a rank table as an init call on that chip would, without waiting for anything.
 * A table that is still initialising gives HCCL_E_AGAIN. */
HCCL4PY_API HcclResult Hccl4pyReadRankTable(const char* path, const char* chip, uint32_t rank,
                                            Hccl4pyTableFacts* facts);

typedef struct Hccl4pyInitOptions {
  /* Polled while the init waits, unless null. HCCL_SUCCESS means "go on"; any other code ends the
   * init with that code, and the other ranks are told. */
  HcclResult (*verdict)(void* argument);
  void* argument;
  int32_t jobRank; /* The caller's rank in the whole job; -1 for its rank in the communicator. */
  /* Unless null, a communicator in which the members are `parentRanks`. The init fails soon after
   * the parent has failed, or a member has left the parent. */
  HcclComm parent;
  const uint32_t* parentRanks;
  uint32_t parentRankCount;
  /* Tells launched jobs apart. If the members' values differ, messages number the members by their
   * ranks in the communicator. */
  uint64_t job;
  /* Every member's rank in the job, if the caller knows that, for the messages of a failed init. */
  const uint32_t* jobRanks;
  uint32_t jobRankCount;
  /* Makes a twin (see Hccl4pyTwin). A root info then leaves alone the ports that HCCL may need. */
  bool isTwin;
} Hccl4pyInitOptions;

/* For the init calls that this thread makes later. NULL restores the defaults. */
HCCL4PY_API void Hccl4pySetInitOptions(const Hccl4pyInitOptions* options);

typedef struct Hccl4pyMember {
  uint32_t jobRank;
  uint32_t localRank; /* Its place among the members on its machine. */
  int32_t device;
  int32_t pid; /* 0 on another machine. */
} Hccl4pyMember;

HCCL4PY_API HcclResult Hccl4pyCommGetMember(HcclComm comm, uint32_t rank, Hccl4pyMember* member);

/* Takes the ranks at fault in this thread's last failure, and returns how many there are. The list
 * lasts until the thread's next call of this function. */
HCCL4PY_API uint32_t Hccl4pyGetRecentPeers(const uint32_t** ranks);

/* Fails the communicator with HCCL_E_TIMEOUT because the caller's own limit has passed in a wait
 * for `stream`. The explanation names who is missing, and `setting` as the limit. */
HCCL4PY_API HcclResult Hccl4pyCommExpire(HcclComm comm, aclrtStream stream, const char* setting);

/* Makes a receive match the oldest send that has its tag (see Hccl4pyCallDescription), and lets it
 * name HCCL4PY_ANY_SOURCE as its peer. Every rank calls this before its first send or receive. The
 * calls on one stream still run in order. Rehearsal gives HCCL_E_NOT_SUPPORT. */
HCCL4PY_API HcclResult Hccl4pyCommSelectByTag(HcclComm comm);
#define HCCL4PY_ANY_SOURCE UINT32_MAX

/* Whether a call that this rank waits for has been in a cycle of waits for a second. */
HCCL4PY_API HcclResult Hccl4pyCommIsDeadlocked(HcclComm comm, bool* isDeadlocked);

/* Fails the communicator, tells its peers, and drops its calls on `stream`. Unlike
 * aclrtStreamAbort, it leaves the stream's other work alone. None of the communicator's calls
 * touches a buffer afterwards. */
HCCL4PY_API HcclResult Hccl4pyCommAbort(HcclComm comm, aclrtStream stream);

/* Whether every rank makes this call with the same `layout` just before its next collective, which
 * may then treat memory in storage order. Every rank that asks gets the same answer, which is false
 * if a rank begins that collective without asking, or is more than a moment late, or is on another
 * machine. */
HCCL4PY_API HcclResult Hccl4pyCommMatchLayout(HcclComm comm, uint32_t layout, bool* isAlike);

/* Gives `own` to the other members of a split, and fills `all` with each member's word. False, on
 * every member, if any word is 0. */
typedef bool (*Hccl4pyExchange)(void* argument, uint64_t own, uint64_t* all);

/* Makes a communicator of `ranks` of `parent`, in that order and with no rendezvous. Each member
 * calls this function, which calls `exchange` once or twice and otherwise does not wait. If any
 * member cannot take part, `*part` is NULL on every member, and the members must meet through a
 * root info. */
HCCL4PY_API HcclResult Hccl4pyCommSplit(HcclComm parent, const uint32_t* ranks, uint32_t count,
                                        const HcclCommConfig* config, Hccl4pyExchange exchange,
                                        void* argument, HcclComm* part);

/* Makes a communicator of the ranks that are left, in their order. Each of those ranks calls this
 * function. The call fails `comm`, which must still be destroyed. A rank that is alive, and is no
 * time-out's root cause, gets `timeoutMs` to come; 0 stands for HCCL_CONNECT_TIMEOUT.
 * Hccl4pySetInitOptions applies. */
HCCL4PY_API HcclResult Hccl4pyCommShrink(HcclComm comm, uint64_t timeoutMs, HcclComm* shrunk);

/* A twin stands beside a communicator of a real HCCL. Each operator is called on the twin, with the
 * same arguments, just before the operator is launched on the real HCCL. The twin touches no
 * buffer, and only compares the ranks' calls. Its verdicts on the job are HCCL_E_PARA,
 * HCCL_E_TIMEOUT and HCCL_E_REMOTE. Any other failure means that the twin is of no more use. */
typedef struct Hccl4pyTwin {
  HcclComm comm;
  aclrtStream stream; /* For all its calls. */
} Hccl4pyTwin;

/* Follows this thread's launch, and gives the call a position. A call that was not launched is
 * withdrawn, unless the launch blocked for so long that the peers were told of the call; the result
 * is then HCCL_E_AGAIN. */
HCCL4PY_API HcclResult Hccl4pyTwinSettle(const Hccl4pyTwin* twin, bool isLaunched,
                                         uint64_t* position);
/* Waits until the other ranks have made the call too. Returns the twin's failure, if any. */
HCCL4PY_API HcclResult Hccl4pyTwinWait(const Hccl4pyTwin* twin, uint64_t position,
                                       uint32_t timeoutMs, bool* isMatched);
/* For a call that the chip has not finished: returns the twin's failure if that concerns the call,
 * or HCCL_E_REMOTE if a rank has died since it made the call. */
HCCL4PY_API HcclResult Hccl4pyTwinCheck(const Hccl4pyTwin* twin, uint64_t position, bool isAwaited);
/* For a call that the chip has finished. The peers then do not blame this rank's end for it. */
HCCL4PY_API HcclResult Hccl4pyTwinFinish(const Hccl4pyTwin* twin, uint64_t position);
/* As Hccl4pyCommExpire, but it returns the failure. */
HCCL4PY_API HcclResult Hccl4pyTwinExpire(const Hccl4pyTwin* twin, uint64_t position,
                                         const char* setting);
/* Ends the twin's work on every rank. Unless `culprit` is null, the twin fails with HCCL_E_REMOTE
 * and blames that rank. The twin should outlast its communicator, since the peers take the twin's
 * end for the rank's. */
HCCL4PY_API HcclResult Hccl4pyTwinStop(const Hccl4pyTwin* twin, const uint32_t* culprit,
                                       const char* reason);

/* What this user's ranks on this machine are doing, as a JSON array. It takes half a second. The
 * text lasts until the thread's next call of this function. */
HCCL4PY_API HcclResult Hccl4pySurvey(const char** json);

/* A number that changes whenever the stream's work moves data or ends. */
HCCL4PY_API aclError Hccl4pyStreamGetMoves(aclrtStream stream, uint64_t* moves);

/* Calls `callback` once the event is complete: now, or later from any thread. The callback must
 * not block, nor call the engine. */
HCCL4PY_API aclError Hccl4pyEventNotify(aclrtEvent event, void (*callback)(void));

/* As aclrtQueryEventStatus, for a library that also polls on its own account: in threads that are
 * not the program's, and on events made with ACL_EVENT_CAPTURE_STREAM_PROGRESS alone, as an
 * allocator's are. In rehearsal such a poll gets its "yes" a little late. The race checker then
 * lets the memory of the finished work be overwritten, as an allocator's reuse does, but not
 * read. */
HCCL4PY_API aclError Hccl4pyPollEvent(aclrtEvent event, bool isProgramThread, bool* isComplete);

typedef struct Hccl4pyKernelOperand {
  const char* name;
  const void* address; /* Of its first element, on a device. */
  uint64_t elementBytes;
  const int64_t* shape;
  const int64_t* strides; /* In elements. */
  int32_t dimensions;
  bool isRead;
  bool isWritten;
  void* data; /* Is set to where the host can reach the first element, if there is one. */
} Hccl4pyKernelOperand;

/* In rehearsal, lets the caller compute a kernel in the stream's order. It checks the operands for
 * races, and waits for the stream, which does not count as a synchronise. If that takes longer than
 * timeoutMs (-1 for no limit), it returns ACL_ERROR_RT_STREAM_SYNC_TIMEOUT and may be repeated. All
 * the names must last as long as the process. */
HCCL4PY_API aclError Hccl4pyBeginKernel(aclrtStream stream, const char* name,
                                        Hccl4pyKernelOperand* operands, uint32_t count,
                                        int32_t timeoutMs);

/* Gives a number to an element type that HCCL lacks; the same name has the same number on every
 * rank. An element has `bytes` bytes, and is reduced as `parts` numbers. */
HCCL4PY_API HcclResult Hccl4pyRegisterElement(const char* name, uint64_t bytes, uint32_t parts,
                                              uint32_t* element);

/* The arguments that errors show of a method. */
enum {
  HCCL4PY_SHOW_ELEMENTS = 1,
  HCCL4PY_SHOW_ROOT = 2,
  HCCL4PY_SHOW_LIST = 4,
  HCCL4PY_SHOW_OP = 8
};

/* Gives a number to a method that is made of HCCL's operators, such as "gather"; the same method
 * has the same number on every rank. A name that starts with '_' is added to the operator's.
 * `subject`, such as "a number", may be empty, and is shown before the arguments. */
HCCL4PY_API HcclResult Hccl4pyRegisterMethod(const char* name, const char* subject, uint32_t shows,
                                             uint32_t* method);

typedef enum Hccl4pyReduction HCCL4PY_ENUM_BASE {
  HCCL4PY_REDUCE_AS_GIVEN = 0,
  HCCL4PY_REDUCE_AVERAGE = 1,        /* With SUM on floats: divides before the one rounding. */
  HCCL4PY_REDUCE_SUM_TO_AVERAGE = 2, /* With SUM: the caller will divide. */
  HCCL4PY_REDUCE_TRUTH = 3,          /* With MAX or MIN on INT8: any or all, as 0 or 1. */
  HCCL4PY_REDUCE_AND = 4,            /* These three are bitwise. They go with SUM on integers. */
  HCCL4PY_REDUCE_OR = 5,
  HCCL4PY_REDUCE_XOR = 6
} Hccl4pyReduction;

/* What HCCL's arguments cannot say of a call. Ranks compare the descriptions, and errors show
 * them. */
typedef struct Hccl4pyCallDescription {
  uint32_t method;  /* From Hccl4pyRegisterMethod, if the call is part of one; or 0. */
  uint32_t element; /* From Hccl4pyRegisterElement; 0 if the data type says it all. */
  uint32_t tag;     /* Of a send or receive; a method's root; or a digest of its list. */
  Hccl4pyReduction reduction;
  /* Unless 0, which callback makes this collective. The collectives of callbacks are matched among
   * themselves, so they need no order against the program's. */
  uint32_t origin;
  uint32_t* source; /* Unless null, gets the sender of a receive from HCCL4PY_ANY_SOURCE. */
  /* For a collective's buffer that has a block for each rank: unless null, each block's address.
   * The buffer itself is then not used, but must not be null. No block that is written may overlap
   * other memory of the call, except that the caller's own block may be in place. */
  void* const* sendBlocks;
  void* const* recvBlocks;
} Hccl4pyCallDescription;

/* Describes this thread's operator calls, until it is called again with NULL. A batch has one
 * description for each item. The descriptions are not copied. */
HCCL4PY_API void Hccl4pyDescribeCalls(const Hccl4pyCallDescription* descriptions);

typedef struct Hccl4pyIntroduction {
  const char* job;
  /* Where rank 0 listens, and admits the ranks that share its secret; NULL for a job on one
   * machine. */
  const char* ip;
  uint16_t port;
  uint32_t rank;
  uint32_t size;
  uint64_t timeoutMs;
  /* These four are for messages: what sets the limit, the rank, the job and the port. */
  const char* setting;
  const char* source;
  const char* jobSetting;
  const char* portSetting;
  const char* entry;              /* One line for the other ranks. */
  bool (*goesOn)(void* argument); /* Polled during the wait. */
  /* Is given every rank's line, once all have come. It returns NULL on failure. */
  const char* (*answer)(void* argument, const char* entries);
  void* argument;
} Hccl4pyIntroduction;

/* Gives every rank of a job rank 0's answer, which lasts until the thread's next call of this
 * function. It needs no device. HCCL_E_AGAIN means that rank 0 is not there yet. */
HCCL4PY_API HcclResult Hccl4pyIntroduce(const Hccl4pyIntroduction* introduction,
                                        const char** answer);

/* Whether ranks on other machines can use the root info. */
HCCL4PY_API HcclResult Hccl4pyRootInfoOpensPort(const HcclRootInfo* rootInfo, bool* opensPort);

/* Makes later inits span machines through this local address, or the interface of this name, unless
 * HCCL_IF_IP or HCCL_SOCKET_IFNAME chooses one. "" stands for the interface that HCCL would
 * take. */
HCCL4PY_API HcclResult Hccl4pySetDefaultAddress(const char* ip);

/* The interface that HCCL's variables choose, or else HCCL would, as "name (address)". The text
 * lasts until the thread's next call of this function. A bad port variable is an error too. */
HCCL4PY_API HcclResult Hccl4pyGetInterface(const char** text);

/* What ranks on different machines prove to one another: HCCL4PY_SECRET, or the user's key file,
 * which is made if need be. `advice` is for a rank whose secret is refused. Both texts last until
 * the thread's next call of this function. */
HCCL4PY_API HcclResult Hccl4pyGetSecret(const char** secret, const char** advice);

/* Whether the reason for each refused call is printed to stderr. The SDK's libraries turn printing
 * on, since C programs seldom ask aclGetRecentErrMsg. Once turned off, printing stays off. */
HCCL4PY_API void Hccl4pyPrintRefusals(bool prints);

/* The processor time that this process's control groups allow, in thousandths of a core; 0 if they
 * set no limit. */
HCCL4PY_API HcclResult Hccl4pyGetCpuQuota(uint64_t* millicores);

/* The host memory that this process can still take, within the limits of its control groups. */
HCCL4PY_API HcclResult Hccl4pyGetAvailableMemory(uint64_t* bytes);

#endif
