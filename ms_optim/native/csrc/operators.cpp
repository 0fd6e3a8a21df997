#include "operators.h"

#include <cmath>
#include <numeric>

#include "numbers.h"
#include "pool.h"
#include "rules.h"

namespace mso {
namespace {

struct Task {
  double cost;
  std::function<void()> run;
};

// In the time of one element of an elementwise update, roughly.
double cost_of(Shape shape) { return shape.size() * (1 + shape.shorter() / 8.0); }

// The most expensive go first, so that the threads end together.
void run_all(std::vector<Task>& tasks) {
  std::stable_sort(tasks.begin(), tasks.end(), [](auto& x, auto& y) { return x.cost > y.cost; });
  double total = 0;
  for (const Task& task : tasks) total += task.cost;
  if (total > kChunk) return parallel_for(tasks.size(), [&](Size index) { tasks[index].run(); });
  for (const Task& task : tasks) task.run();
}

void update_all(const Plan& plan) {
  std::vector<Task> tasks, afterwards;
  for (const Entry& entry : plan.entries) {
    const double size = entry.gradient.size;
    const Rule& rule = *entry.rule;
    if (rule.kernel == Kernel::kAdam) {
      tasks.push_back({size, [&] { update_adam(entry, rule.adam); }});
    } else if (rule.kernel == Kernel::kLamb) {
      tasks.push_back({size, [&] { update_lamb(entry, rule.adam); }});
    } else if (entry.direction) {
      tasks.push_back({size, [&] { update_momentum(entry, rule.muon); }});
    } else {
      for (const Matrix& matrix : entry.matrices) {
        tasks.push_back({cost_of(matrix.shape), [&] { update_muon(entry, matrix, rule.muon); }});
      }
      if (entry.m.scales) afterwards.push_back({size, [&] { update_momentum(entry, rule.muon); }});
    }
  }
  run_all(tasks);
  run_all(afterwards);
}

void orthogonalize_one(const float* from, float* to, Shape shape, const Iteration& iteration) {
  float* x = reserve_matrix(shape, iteration);
  const Size size = shape.size(), band = 4 * kChunk;
  const double squares = parallel_sum(ceil_div(size, band), [&](Size index) {
    const Range part = nth_range(index, band, size);
    std::copy_n(from + part.begin, part.size(), x + part.begin);
    return vectorized([=] { return sum_of_squares(x + part.begin, part.size()); });
  });
  std::copy_n(orthogonalize(x, shape, std::sqrt(squares), iteration), size, to);
}

}  // namespace

void step(const Arguments& arguments) {
  const Plan plan = read_plan(arguments);
  const Tensor result =
      arguments.of_type(arguments.count - 1, Type::kInt32, "the result is not int32");
  require(result.size == 1, "the result is not one number");
  require(plan.status || plan.file.descriptor < 0, "a file needs a status");
  // A failure of the file is a result and not an error, after which MindSpore could not run the
  // graph again. The state is then part old and part new, so no later step may use it.
  int failure = plan.status ? *plan.status : 0;
  if (!failure) {
    try {
      update_all(plan);
      if (plan.status) plan.file.check_earlier_writes();
      if (*plan.step < INT32_MAX - 2) ++*plan.step;  // it stops rather than wraps
    } catch (const std::system_error& error) {
      if (!plan.status) throw;
      failure = *plan.status = error.code().value();
    }
  }
  *static_cast<std::int32_t*>(result.data) = failure;
  for (const Entry& entry : plan.entries) {
    if (failure && entry.direction) std::fill_n(entry.direction, entry.gradient.size, 0.0f);
  }
}

void orthogonalize_batches(const Arguments& arguments) {
  const Iteration iteration = read_iteration(arguments);
  require(arguments.count % 2 == 1, "each input needs one output");
  const Size count = arguments.count / 2;
  std::vector<Task> tasks;
  for (Size index = 1; index <= count; ++index) {
    const Tensor from = arguments.of_type(index, Type::kFloat32, "a matrix is not float32");
    const Tensor to = arguments.of_type(count + index, Type::kFloat32, "a result is not float32");
    require(from.rank >= 2 && from.same_shape(to), "a result's shape is not its matrix's");
    const Shape shape{from.shape[from.rank - 2], from.shape[from.rank - 1]};
    require(shape.longer() <= INT32_MAX, "a matrix is too long");
    for (Size offset = 0; offset < from.size; offset += shape.size()) {
      tasks.push_back({cost_of(shape), [=, &iteration] {
                         orthogonalize_one(from.floats() + offset, to.floats() + offset, shape,
                                           iteration);
                       }});
    }
  }
  run_all(tasks);
}

void query_int16(const Arguments& arguments) {
  const Iteration iteration = read_iteration(arguments);
  const Tensor shape = arguments.of_type(1, Type::kInt32, "the shape is not int32");
  const Tensor answer = arguments.of_type(2, Type::kInt32, "the answer is not int32");
  require(shape.size == 2 && answer.size == 1, "it takes two sides, and gives one answer");
  const auto* sides = static_cast<const std::int32_t*>(shape.data);
  require(sides[0] > 0 && sides[1] > 0, "the shape is empty");
  *static_cast<std::int32_t*>(answer.data) = uses_int16({sides[0], sides[1]}, iteration);
}

void global_norm(const Arguments& arguments) {
  const Tensor result =
      arguments.of_type(arguments.count - 1, Type::kFloat32, "the norm is not float32");
  require(result.size == 1 || result.size == arguments.count,
          "the result is neither one number nor one more than there are tensors");
  std::vector<double> sums(arguments.count - 1);
  std::vector<Task> tasks;
  for (int index = 0; index < arguments.count - 1; ++index) {
    const Tensor tensor = arguments.of_type(index, Type::kFloat32, "a gradient is not float32");
    // Reading alone is some eight times quicker than an update.
    tasks.push_back({tensor.size / 8.0, [tensor, &sum = sums[index]] {
                       constexpr Size kPart = 8 * kChunk;
                       sum = parallel_sum(ceil_div(tensor.size, kPart), [&](Size part) {
                         const Range range = nth_range(part, kPart, tensor.size);
                         return vectorized([=] {
                           return sum_of_squares(tensor.floats() + range.begin, range.size());
                         });
                       });
                     }});
  }
  run_all(tasks);
  *result.floats() = std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0));
  for (Size index = 1; index < result.size; ++index) {
    result.floats()[index] = std::sqrt(sums[index - 1]);
  }
}

}  // namespace mso
