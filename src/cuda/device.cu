#include "cuda/device.h"

#include "cuda/apply.cuh"
#include "cuda/draw/draw.cuh"

namespace dropblock::cuda {
namespace {

void Copy(void* to, const void* from, size_t bytes, void* stream) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, InOrder(stream).stream));
}

void Fetch(void* host, const void* from, size_t bytes, void* stream) {
  Check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, InOrder(stream).stream));
  Check(cudaStreamSynchronize(InOrder(stream).stream));
}

}  // namespace

const Device kDevice{Draw, Load, LaunchApply, Unpack, {Copy, Fetch, Clear}};

bool ForceStrategy(std::string_view name) {
  if (name != "auto" && name != "serial" && name != "small-tiles") return false;
  strategy = name == "auto"     ? Strategy::kAuto
             : name == "serial" ? Strategy::kSerial
                                : Strategy::kSmallTiles;
  return true;
}

}  // namespace dropblock::cuda
