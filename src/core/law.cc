#include "core/law.h"

#include <array>

namespace dropblock {
namespace {

struct Question {
  Plane plane;
  float rate;
};

struct Answer {
  Question question;
  Law law;
};

size_t Hash(const Question& question) {
  uint64_t hash = 0;
  for (uint32_t word : BitCast<std::array<uint32_t, sizeof(Question) / 4>>(question)) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15;
  }
  return hash >> 32;
}

}  // namespace

Law SolveLaw(const Plane& plane, float rate) {
  // A network has a few plane sizes and rates; a collision costs only another search.
  thread_local std::array<Answer, 64> answers{};
  const Question question{plane, rate};
  Answer& answer = answers[Hash(question) % answers.size()];
  if (memcmp(&answer.question, &question, sizeof(question)) != 0) {
    const auto bisect = [](auto holds) {
      uint32_t low = 0, high = kBitsOfOne;
      while (high - low > 1) {
        const uint32_t middle = low + (high - low) / 2;
        (holds(middle) ? low : high) = middle;
      }
      return low;
    };
    answer = {question, {}};
    FillLaw(StartChance(plane, rate, bisect), &answer.law);
  }
  return answer.law;
}

}  // namespace dropblock
