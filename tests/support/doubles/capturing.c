/* Lets a test say that streams are being captured in a graph. */
int is_capturing;

int aclmdlRICaptureGetInfo(void* stream, int* status, void** model) {
  (void)stream;
  return *status = is_capturing, *model = 0, 0;
}
