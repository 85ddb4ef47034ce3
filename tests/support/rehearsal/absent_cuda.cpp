// Autograd switches to a tensor's device and stream, and aborts if no library answers for CUDA. This does.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device kOnlyDevice(c10::DeviceType::CUDA, 0);

struct OneDeviceOneStream final : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, kOnlyDevice); }

  c10::Device getDevice() const override { return kOnlyDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kOnlyDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, OneDeviceOneStream);

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
