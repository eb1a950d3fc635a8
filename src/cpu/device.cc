#include "cpu/device.h"

#include <pthread.h>

#include <atomic>

#include "cpu/draw/draw.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace dropblock::cpu {
namespace {

const Kernels* BestKernels() { return Avx2Kernels() ? Avx2Kernels() : ScalarKernels(); }
std::atomic<const Kernels*> chosen_kernels{BestKernels()};

const int fork_handler = pthread_atfork(nullptr, nullptr, UseOneThread);

void DrawThenFusedForward(const MaskParams& mask, const MaskState& state,
                          const FusedForwardParams& params, void*) {
  Draw(mask, state, nullptr);
  FusedForward(params, nullptr);
}

void Copy(void* to, const void* from, size_t bytes, void*) { memcpy(to, from, bytes); }

void Clear(void* array, size_t bytes, void*) { memset(array, 0, bytes); }

}  // namespace

const Device kDevice{Draw,
                     Load,
                     Apply,
                     FusedForward,
                     DrawThenFusedForward,
                     FusedBackward,
                     Unpack,
                     {Copy, Copy, Clear, nullptr}};

const Kernels& ChosenKernels() { return *chosen_kernels; }

void UseOneThread() { use_one_thread = true; }

const char* Strategy() { return ChosenKernels().name; }

bool ForceStrategy(std::string_view name) {
  const Kernels* kernels = name == "auto"     ? BestKernels()
                           : name == "avx2"   ? Avx2Kernels()
                           : name == "scalar" ? ScalarKernels()
                                              : nullptr;
  if (kernels) chosen_kernels = kernels;
  return kernels;
}

}  // namespace dropblock::cpu
