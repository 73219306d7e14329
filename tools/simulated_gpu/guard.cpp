// What PyTorch's C++ core asks of CUDA, even for tensors without data: the current device, its stream, and events.
// The CPU build has no answers, and the CUDA build would ask the driver.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using namespace c10;

constexpr DeviceIndex kCurrent = 1;  // the same as DEVICE in rules.py

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return Device(kCUDA, kCurrent); }
  DeviceIndex deviceCount() const noexcept override { return kCurrent + 1; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

}  // namespace

// Before `import torch`, which looks the hooks up once. The priority keeps the CUDA build's own hooks out.
extern "C" void register_hooks() {
  auto create = [](at::CUDAHooksArgs) -> std::unique_ptr<at::CUDAHooksInterface> { return std::make_unique<Hooks>(); };
  at::CUDAHooksRegistry()->Register("CUDAHooks", create, REGISTRY_PREFERRED);
}

// After `import torch`, because the last guard to be registered wins.
extern "C" void register_guard() { impl::DeviceGuardImplRegistrar(kCUDA, new Guard); }
