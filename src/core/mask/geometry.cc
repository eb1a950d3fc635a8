#include "core/mask/geometry.h"

#include <algorithm>
#include <array>
#include <tuple>

namespace dropblock {
namespace {

struct Axis {
  uint32_t extent, block, positions, stride;
};

Axis Place(Tensor::Axis axis) {
  const uint32_t block = axis.shared ? axis.extent : axis.block;
  return {axis.extent, block, axis.extent - block + 1, 0};
}

// Fills `block` and `reach`. Axes that are contiguous in memory become one loop.
void DescribeBlock(const std::array<Axis*, 4>& inner_first, Geometry* geometry) {
  Repeats* loop = geometry->block;
  *loop = {1, 1};
  for (const Axis* axis : inner_first) {
    if (axis->block == 1) continue;
    geometry->reach += (axis->block - 1) * axis->stride;
    if (uint64_t{loop->count} * loop->stride == axis->stride) {
      loop->count *= axis->block;
    } else {
      *++loop = {axis->block, axis->stride};
    }
  }
}

// Fills `position_stride` and `wraps`.
void DescribePositions(const std::array<Axis, 4>& fastest_first, Geometry* geometry) {
  uint32_t period = 1, stride = 1;
  geometry->position_stride = 1;
  for (const Axis& axis : fastest_first) {
    if (axis.positions == 1) continue;
    if (period == 1) {
      geometry->position_stride = stride = axis.stride;
    } else if (axis.stride != period * stride) {
      geometry->wraps[geometry->wrap_count++] = {Divisor(period), axis.stride - period * stride};
      period = 1;
      stride = axis.stride;
    }
    period *= axis.positions;
  }
}

}  // namespace

Geometry MakeGeometry(const Tensor& tensor, uint64_t sample_offset) {
  const bool planes_are_segments = tensor.channel.shared && !tensor.channels_last;
  const uint32_t segments_per_sample = planes_are_segments ? tensor.channel.extent : 1;
  const uint32_t segments = tensor.batch.extent * segments_per_sample;
  Axis channel = Place(planes_are_segments ? Tensor::Axis{} : tensor.channel);
  Axis depth = Place(tensor.spatial[0]);
  Axis height = Place(tensor.spatial[1]);
  Axis width = Place(tensor.spatial[2]);

  const bool channels_last = tensor.channels_last && tensor.channel.shared;
  const auto inner_first = channels_last ? std::array{&channel, &width, &height, &depth}
                                         : std::array{&width, &height, &depth, &channel};
  uint32_t segment_cells = 1;
  for (Axis* axis : inner_first) {
    axis->stride = segment_cells;
    segment_cells *= axis->extent;
  }

  Geometry geometry{};
  geometry.cells = segments * segment_cells;
  geometry.segment_cells = Divisor(segment_cells);
  geometry.segments_per_stream = Divisor(tensor.batch.shared ? segments : segments_per_sample);
  geometry.first_stream = tensor.batch.shared ? 0 : sample_offset;

  DescribeBlock(inner_first, &geometry);
  DescribePositions({width, height, depth, channel}, &geometry);

  if (channels_last) channel.stride = segment_cells;  // its one position spans the segment
  const Axis numbered[4] = {channel, depth, height, width};
  geometry.segment_positions = 1;
  for (int i = 0; i < 4; ++i) {
    geometry.axes[i] = {Divisor(numbered[i].stride), numbered[i].positions};
    geometry.segment_positions *= numbered[i].positions;
  }
  return geometry;
}

Plane MakePlane(const Tensor& tensor, bool calibrate) {
  Plane plane{{}, 1, 1, 1, calibrate};
  for (int i = 0; i < 3; ++i) {
    const Axis axis = Place(tensor.spatial[i].shared ? Tensor::Axis{} : tensor.spatial[i]);
    const uint32_t depth = Min(axis.block, axis.positions);
    plane.covers[i] = {depth, axis.extent - 2 * (depth - 1)};
    plane.cells *= axis.extent;
    plane.block_cells *= axis.block;
    plane.positions *= axis.positions;
  }
  std::sort(plane.covers, plane.covers + 3, [](Cover a, Cover b) {
    return std::tie(a.depth, a.plateau) < std::tie(b.depth, b.plateau);
  });
  return plane;
}

}  // namespace dropblock
