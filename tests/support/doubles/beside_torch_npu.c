/* What torch_npu asks of the runtime by name, beyond the SDK. None of it does anything, which is
 * why it is not in the SDK. This is built as libascendcl.so, on top of the SDK's libacl_rt.so. */
#include <stdint.h>

int aclSetCompileopt(void) { return 0; }
int aclrtSetSysParamOpt(void) { return 0; }
int aclrtCtxSetSysParamOpt(void) { return 0; }
int aclrtSetOpExecuteTimeOut(void) { return 0; }
int aclrtGetSysParamOpt(int option, int64_t* value) {
  (void)option;
  return *value = 0, 0;
}

/* Lets a test say that streams are being captured in a graph. */
int is_capturing;
int aclmdlRICaptureGetInfo(void* stream, int* status, void** model) {
  (void)stream;
  return *status = is_capturing, *model = 0, 0;
}
