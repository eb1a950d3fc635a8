#include "core/mask/start_distribution.h"

#include <array>

namespace dropblock {
namespace {

struct CacheKey {
  Plane plane;
  float rate;
};

struct CacheEntry {
  CacheKey key;
  StartDistribution distribution;
};

size_t Hash(const CacheKey& key) {
  uint64_t hash = 0;
  for (uint32_t word : BitCast<std::array<uint32_t, sizeof(CacheKey) / 4>>(key)) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15;
  }
  return hash >> 32;
}

}  // namespace

StartDistribution SolveDistribution(const Plane& plane, float rate) {
  // A small cache is enough, because a network has only a few plane sizes and rates. A collision
  // costs only another search.
  thread_local std::array<CacheEntry, 64> cache{};
  const CacheKey key{plane, rate};
  CacheEntry& entry = cache[Hash(key) % cache.size()];
  if (memcmp(&entry.key, &key, sizeof(key)) != 0) {
    const auto bisect = [](auto holds) {
      uint32_t low = 0, high = kBitsOfOne;
      while (high - low > 1) {
        const uint32_t middle = low + (high - low) / 2;
        (holds(middle) ? low : high) = middle;
      }
      return low;
    };
    entry = {key, {}};
    FillDistribution(SolveGamma(plane, rate, bisect), &entry.distribution);
  }
  return entry.distribution;
}

}  // namespace dropblock
