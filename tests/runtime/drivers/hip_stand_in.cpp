// A HIP runtime with two GPUs and no hardware. It refuses what the real one would, and hands each launch to the test.
#include <cstring>
#include <string>
#include <utility>

enum Status { success = 0, invalid_value = 1, invalid_device = 101, invalid_image = 200, invalid_handle = 400, unsafe = 900 };
enum { global_mode = 0, relaxed_mode = 2 };

struct Module {
  const char* image;  // not copied
  int device;
};
struct Function {
  Module* module;
  std::string name;
};

using OnLaunch = int (*)(const char* image, const char* name, int device, const unsigned* sizes, void* stream, void** parameters);

static thread_local int current_device, capture_mode = global_mode, last_error;

static int status(int code) { return code ? last_error = code : code; }

extern "C" {

OnLaunch on_launch;
int capturing;

int current_capture_mode() { return capture_mode; }

const char* hipGetErrorName(int) { return "a name"; }
const char* hipGetErrorString(int code) { return code == invalid_image ? "device kernel image is invalid" : "it failed"; }
int hipRuntimeGetVersion(int* version) { return *version = 70051831, success; }
int hipGetLastError() { return std::exchange(last_error, success); }
int hipGetDevice(int* device) { return *device = current_device, success; }
int hipSetDevice(int device) { return device < 2 ? (current_device = device, success) : status(invalid_device); }
int hipThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), success; }

int hipModuleLoadData(Module** module, const char* image) {
  if (capturing && capture_mode != relaxed_mode) return status(unsafe);
  if (std::memcmp(image, "\177ELF", 4)) return status(invalid_image);
  *module = new Module{image, current_device};
  return success;
}

int hipModuleGetFunction(Function** function, Module* module, const char* name) {
  *function = new Function{module, name};
  return success;
}

// A stream's handle holds its device in its low byte. The null stream is the current device's.
int hipModuleLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                          unsigned shared_bytes, void* stream, void** parameters, void** extra) {
  const int device = stream ? reinterpret_cast<size_t>(stream) & 0xff : current_device;
  if (!parameters || extra || shared_bytes > 65536) return status(invalid_value);
  if (device != function->module->device) return status(invalid_handle);
  const unsigned sizes[] = {gx, gy, gz, bx, by, bz, shared_bytes};
  return status(on_launch(function->module->image, function->name.c_str(), device, sizes, stream, parameters));
}
}
