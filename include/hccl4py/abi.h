/* What the C headers need in order to be both C99 and C++11. */
#ifndef HCCL4PY_ABI_H
#define HCCL4PY_ABI_H

#ifdef __cplusplus
#define HCCL4PY_API extern "C" __attribute__((visibility("default")))
/* A fixed base makes every 32-bit value a valid enumerator, so an unknown value can be refused. */
#define HCCL4PY_ENUM_BASE : unsigned int
#define HCCL4PY_SIGNED_ENUM_BASE : int
#else
#define HCCL4PY_API extern __attribute__((visibility("default")))
#define HCCL4PY_ENUM_BASE
#define HCCL4PY_SIGNED_ENUM_BASE
#endif

#endif
