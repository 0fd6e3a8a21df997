#include <cmath>

#include "numbers.h"
#include "pool.h"
#include "prefetch.h"
#include "rules.h"

namespace mso {
namespace {

// Rows that make one inner task. A small matrix is one band, and so wakes no other thread.
struct Bands {
  explicit Bands(Shape shape)
      : rows(shape.rows),
        height(ceil_div(4 * kChunk, shape.columns)),
        count(ceil_div(rows, height)) {}
  Range operator[](Size index) const { return nth_range(index, height, rows); }
  Size rows, height, count;
};

// Calls visit(offset in the parameter, offset in the matrix, count) on each contiguous chunk.
template <class Visit>
void for_chunks(const Matrix& matrix, Range rows, const Visit& visit) {
  const Size width = matrix.shape.columns;
  Size top = 0;
  for (const Run& run : matrix.runs) {
    const Size begin = std::max(rows.begin, top), end = std::min(rows.end, top + run.rows);
    const Size together = run.stride == width ? end - begin : 1;
    for (Size row = begin; row < end; row += together) {
      for (Size done = 0; done < together * width; done += kChunk) {
        visit(run.offset + (row - top) * run.stride + done, row * width + done,
              std::min(kChunk, together * width - done));
      }
    }
    top += run.rows;
  }
}

// Advances the momentum, writes the direction, and returns the direction's sum of squares. Unless
// the new momentum is to be `kept`, it must be codes, which are opened into a buffer.
double advance(const Entry& entry, const MuonSettings& settings, Size offset, Size count,
               float* direction, bool kept) {
  const Entry::Buffers buffers = entry.buffers();
  const float* g = read_floats(entry.gradient, offset, count, buffers.gradient);
  float* m = entry.m.open(offset, count, buffers.m);
  const double squares =
      vectorized([=, momentum = float(settings.momentum), nesterov = settings.nesterov] {
        const float ahead = nesterov ? momentum : 1, now = nesterov ? 1 : 0;
        const auto update_one = [=](Size i) {
          const float gradient = g[i], mean = m[i] = momentum * m[i] + gradient;
          direction[i] = now * gradient + ahead * mean;
        };
        stream(count, update_one, g, m, direction);
        return sum_of_squares(direction, count);
      });
  if (kept) entry.m.close(offset, count, m, entry.step);
  return squares;
}

// NorMuon. Advances the rows' mean squares, and returns the factor that normalises each row.
std::vector<float> row_factors(const float* x, const Matrix& matrix, double beta) {
  const auto [rows, columns] = matrix.shape;
  const Bands bands(matrix.shape);
  std::vector<double> squares(rows);
  parallel_for(bands.count, [&](Size index) {
    vectorized([=, band = bands[index], out = squares.data(), width = matrix.shape.columns] {
      for (Size row = band.begin; row < band.end; ++row) {
        float sum = 0;  // an orthogonalised row's squares cannot overflow
#pragma omp simd reduction(+ : sum)
        for (Size i = row * width; i < (row + 1) * width; ++i) sum += x[i] * x[i];
        out[row] = sum;
      }
    });
  });
  std::vector<float> factors(rows);
  const double to_mean = double{matrix.scale} * matrix.scale / columns;
  double before = 0, after = 0;
  for (Size row = 0; row < rows; ++row) {
    const float mean = matrix.neurons[row] =
        beta * matrix.neurons[row] + (1 - beta) * to_mean * squares[row];
    factors[row] = mean == 0 ? 1 : 1 / std::sqrt(mean);
    before += squares[row];
    after += squares[row] * factors[row] * factors[row];
  }
  const float restore = after == 0 ? 1 : std::sqrt(before / after);
  for (float& factor : factors) factor *= restore;
  return factors;
}

template <bool kCautious>
void apply(float* weight, const float* x, Size count, float scale, float rate, float decay) {
  const auto update_one = [=](Size i) {
    const float p = weight[i], update = scale * x[i];
    const bool opposed = kCautious && (((update > 0) & (p < 0)) | ((update < 0) & (p > 0)));
    weight[i] = p * (opposed ? 1 : 1 - rate * decay) - rate * update;
  };
  stream(count, update_one, weight, x);
}

}  // namespace

void update_muon(const Entry& entry, const Matrix& matrix, const MuonSettings& settings) {
  const Bands bands(matrix.shape);
  float* direction = reserve_matrix(matrix.shape, settings.iteration);
  const double squares = parallel_sum(bands.count, [&](Size index) {
    double sum = 0;
    for_chunks(matrix, bands[index], [&](Size offset, Size place, Size count) {
      sum += advance(entry, settings, offset, count, direction + place, !entry.m.scales);
    });
    return sum;
  });

  const float* x = orthogonalize(direction, matrix.shape, std::sqrt(squares), settings.iteration);
  const auto factors =
      matrix.neurons ? row_factors(x, matrix, settings.neuron_beta) : std::vector<float>();

  const Size width = matrix.shape.columns;
  parallel_for(bands.count, [&](Size index) {
    for_chunks(matrix, bands[index], [&](Size offset, Size place, Size count) {
      float* weight = entry.weight.open(offset, count, entry.buffers().weight);
      vectorized([&] {
        // With NorMuon the scale changes from row to row.
        for (Size done = 0, part = count; done < count; done += part) {
          float scale = matrix.scale;
          if (matrix.neurons) {
            scale *= factors[(place + done) / width];
            part = std::min(count - done, width - (place + done) % width);
          }
          if (settings.cautious_decay) {
            apply<true>(weight + done, x + place + done, part, scale, entry.rate, entry.decay);
          } else {
            apply<false>(weight + done, x + place + done, part, scale, entry.rate, entry.decay);
          }
        }
      });
      entry.weight.close(offset, count, weight);
    });
  });
}

void update_momentum(const Entry& entry, const MuonSettings& settings) {
  const Size size = entry.gradient.size;
  parallel_for(ceil_div(size, kChunk), [&](Size index) {
    const Range chunk = nth_range(index, kChunk, size);
    float* direction =
        entry.direction ? entry.direction + chunk.begin : entry.buffers().v;  // spare
    advance(entry, settings, chunk.begin, chunk.size(), direction, true);
  });
}

}  // namespace mso
