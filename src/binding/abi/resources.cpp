#include "abi/resources.h"

namespace hccl4py {

void ContextScope::enter(aclrtContext context) {
  recent_explanation();
  // If this fails, so does the next call, with a better explanation.
  the_library.aclrtSetCurrentContext(context);
}

void ContextScope::leave() const {
  the_library.aclrtSetCurrentContext(previous_);
  follow_device();
}

bool is_being_captured(aclrtStream stream) {
  aclmdlRICaptureStatus status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  aclmdlRI model = nullptr;
  // A release without the call has no graphs.
  if (the_library.aclmdlRICaptureGetInfo(stream, &status, &model) != ACL_SUCCESS)
    recent_explanation();
  return status != ACL_MODEL_RI_CAPTURE_STATUS_NONE;
}

void copy_now(void* to, const void* from, size_t bytes, aclrtMemcpyKind kind) {
  // Releases before 9.1 refuse to copy nothing.
  if (bytes != 0) call(the_library.aclrtMemcpy, to, bytes, from, bytes, kind);
}

OwnedStream create_stream() {
  aclrtStream stream = nullptr;
  call(the_library.aclrtCreateStream, &stream);
  return OwnedStream(stream);
}

SharedEvent record_event(aclrtStream stream) {
  aclrtEvent created = nullptr;
  call(the_library.aclrtCreateEvent, &created);
  SharedEvent event(created, AclReleaser<&Library::aclrtDestroyEvent>());
  call(the_library.aclrtRecordEvent, created, stream);
  return event;
}

}  // namespace hccl4py
