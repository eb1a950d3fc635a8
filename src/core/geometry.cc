#include "core/geometry.h"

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

// Fuses the block's axes wherever one continues where the previous ends.
void DescribeBlock(const std::array<Axis*, 4>& inner_first, Geometry* geometry) {
  Steps* loop = geometry->block;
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
  const bool planes_are_units = tensor.channel.shared && !tensor.channels_last;
  const uint32_t units_per_sample = planes_are_units ? tensor.channel.extent : 1;
  const uint32_t units = tensor.batch.extent * units_per_sample;
  Axis channel = Place(planes_are_units ? Tensor::Axis{} : tensor.channel);
  Axis depth = Place(tensor.spatial[0]);
  Axis height = Place(tensor.spatial[1]);
  Axis width = Place(tensor.spatial[2]);

  const bool channels_last = tensor.channels_last && tensor.channel.shared;
  const auto inner_first = channels_last ? std::array{&channel, &width, &height, &depth}
                                         : std::array{&width, &height, &depth, &channel};
  uint32_t unit_cells = 1;
  for (Axis* axis : inner_first) {
    axis->stride = unit_cells;
    unit_cells *= axis->extent;
  }

  Geometry geometry{};
  geometry.cells = units * unit_cells;
  geometry.unit_cells = Divisor(unit_cells);
  geometry.units_per_stream = Divisor(tensor.batch.shared ? units : units_per_sample);
  geometry.first_stream = tensor.batch.shared ? 0 : sample_offset;

  DescribeBlock(inner_first, &geometry);
  DescribePositions({width, height, depth, channel}, &geometry);

  if (channels_last) channel.stride = unit_cells;  // its one position spans the unit
  const Axis numbered[4] = {channel, depth, height, width};
  geometry.unit_positions = 1;
  for (int i = 0; i < 4; ++i) {
    geometry.axes[i] = {Divisor(numbered[i].stride), numbered[i].positions};
    geometry.unit_positions *= numbered[i].positions;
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
