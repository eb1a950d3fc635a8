#include "core/mask/geometry.h"

#include <algorithm>
#include <array>
#include <tuple>

namespace dropblock {
namespace {

struct Axis {
  uint32_t extent, block;
  uint32_t before, after;  // how far a block may overhang each end
  uint32_t positions, stride;

  // Returns the largest number of positions on this axis whose blocks cover one cell.
  uint32_t Depth() const { return Min(block, positions); }
};

Axis Place(Tensor::Axis axis, Edges edges = Edges::kInside) {
  if (axis.shared) return {axis.extent, axis.extent, 0, 0, 1, 0};
  uint32_t before = 0, after = 0;
  if (edges == Edges::kCentered) before = axis.block / 2, after = (axis.block - 1) / 2;
  if (edges == Edges::kUniform) before = after = axis.block - 1;
  return {axis.extent, axis.block, before, after, axis.extent - axis.block + 1 + before + after, 0};
}

// Fills the geometry's `block` and `reach`. Axes that are contiguous in memory become one loop.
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

// Fills the geometry's `position_stride` and `wraps`.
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

uint64_t Tensor::PlanePositions() const {
  uint64_t positions = 1;
  for (const Axis& axis : spatial) positions *= Place(axis, edges).positions;
  return positions;
}

bool Tensor::Overhangs() const {
  return std::any_of(spatial, spatial + 3, [&](Axis axis) { return Place(axis, edges).before; });
}

bool Tensor::OverlapsDeeply() const {
  uint32_t overlap = 1;
  for (const Axis& axis : spatial) overlap *= Place(axis).Depth();
  return overlap > kDeepOverlap && !Overhangs();
}

Geometry MakeGeometry(const Tensor& tensor, uint64_t sample_offset) {
  const bool planes_are_segments = tensor.channel.shared && !tensor.channels_last;
  const uint32_t segments_per_sample = planes_are_segments ? tensor.channel.extent : 1;
  const uint32_t segments = tensor.batch.extent * segments_per_sample;
  Axis channel = Place(planes_are_segments ? Tensor::Axis{} : tensor.channel);
  Axis depth = Place(tensor.spatial[0], tensor.edges);
  Axis height = Place(tensor.spatial[1], tensor.edges);
  Axis width = Place(tensor.spatial[2], tensor.edges);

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
  geometry.count = Divisor(Max(tensor.count, 1u));
  geometry.plane_positions = tensor.PlanePositions();
  geometry.segment_positions = channel.positions * geometry.plane_positions;
  geometry.overhangs = tensor.Overhangs();

  DescribeBlock(inner_first, &geometry);
  DescribePositions({width, height, depth, channel}, &geometry);

  // A shared channel axis has a single position, which spans the whole segment.
  if (channels_last) channel.stride = segment_cells;
  const Axis numbered[4] = {channel, depth, height, width};
  for (int i = 0; i < 4; ++i) {
    const Axis& axis = numbered[i];
    geometry.axes[i] = {Divisor(axis.stride), Divisor(axis.positions), axis.extent, axis.block,
                        axis.before};
  }
  return geometry;
}

Plane MakePlane(const Tensor& tensor, bool calibrate) {
  Plane plane{{}, 1, 1, 1, calibrate};
  for (int i = 0; i < 3; ++i) {
    const Tensor::Axis given = tensor.spatial[i].shared ? Tensor::Axis{} : tensor.spatial[i];
    const Axis axis = Place(given, tensor.edges);
    const uint32_t depth = axis.Depth(), ramps = 2 * (depth - 1) - axis.before - axis.after;
    plane.covers[i] = {depth, axis.extent - ramps, {axis.before + 1, axis.after + 1}};
    plane.cells *= axis.extent;
    plane.block_cells *= axis.block;
    plane.positions *= tensor.edges == Edges::kUniform ? axis.extent : Place(given).positions;
  }
  std::sort(plane.covers, plane.covers + 3, [](Cover a, Cover b) {
    return std::tie(a.depth, a.plateau) < std::tie(b.depth, b.plateau);
  });
  return plane;
}

}  // namespace dropblock
