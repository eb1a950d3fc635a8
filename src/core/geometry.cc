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
  Steps loops[4] = {{1, 1}};
  int last = 0;
  geometry->reach = 0;
  for (const Axis* axis : inner_first) {
    if (axis->block == 1) continue;
    geometry->reach += (axis->block - 1) * axis->stride;
    if (uint64_t{loops[last].count} * loops[last].stride == axis->stride) {
      loops[last].count *= axis->block;
    } else {
      loops[++last] = {axis->block, axis->stride};
    }
  }
  geometry->run = loops[0].count;
  // The outermost loop, which threads share out, comes first; the rest fill from the inside.
  if (last >= 1) geometry->repeats[0] = loops[last];
  if (last >= 2) geometry->repeats[2] = loops[1];
  if (last >= 3) geometry->repeats[1] = loops[2];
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

  const auto inner_first = tensor.channels_last ? std::array{&channel, &width, &height, &depth}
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

  const Axis numbered[4] = {width, height, depth, channel};
  geometry.carries[0] = width.stride;
  for (int i = 0; i < 3; ++i) {
    geometry.positions[i] = Divisor(numbered[i].positions);
    // Wraps around where channels come last; so does the sum in CellOf, back to the right cell.
    geometry.carries[i + 1] = numbered[i + 1].stride - numbered[i].positions * numbered[i].stride;
  }

  const Axis single_line{1, 1, 1, unit_cells};
  const Axis line[4] = {tensor.channels_last ? single_line : channel, depth, height, width};
  geometry.lines = tensor.channels_last ? channel.positions : 1;
  geometry.line_positions = 1;
  for (int i = 0; i < 4; ++i) {
    geometry.line_strides[i] = Divisor(line[i].stride);
    geometry.line_counts[i] = line[i].positions;
    geometry.line_positions *= line[i].positions;
  }
  geometry.unit_positions = geometry.lines * geometry.line_positions;

  DescribeBlock(inner_first, &geometry);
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
