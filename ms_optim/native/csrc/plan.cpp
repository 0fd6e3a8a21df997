#include "plan.h"

#include <cstring>

#include "pool.h"

namespace mso {
namespace {

constexpr Size kLongestSide = INT32_MAX;  // what a BLAS can take

class Reader {
 public:
  explicit Reader(const Arguments& arguments)
      : arguments_(arguments), words_(arguments.of_type(0, Type::kInt64, "the plan is not int64")) {
    require(word() == kPlanVersion, "the plan is of another version");
  }

  Plan plan() {
    Plan plan{};
    plan.step = counter();
    plan.first_step = within(-1, 0);
    plan.status = counter();
    file_ = plan.file = {static_cast<int>(within(-1, INT32_MAX))};
    plan.adam = {scalar(), real(), real(), flag(), flag(), flag(), flag(), flag(), real(), real()};
    plan.muon = {scalar(), flag(), flag(), real(), iteration()};
    plan.entries.resize(count());
    for (Entry& each : plan.entries) each = entry(plan);
    require(next_ == words_.size, "the plan is too long");
    return plan;
  }

  Iteration iteration() {
    Iteration result{static_cast<Precision>(within(0, 3)), std::vector<Step>(count())};
    for (Step& step : result.steps) step = {single(), single(), single(), flag()};
    require(!result.steps.empty() && result.steps.back().restart, "the iteration does not end");
    return result;
  }

 private:
  Entry entry(const Plan& plan) {
    Entry entry{};
    entry.rule = static_cast<Rule>(within(0, 3));
    const Tensor weight = entry.weight.values = arguments_[word()];
    entry.gradient = arguments_[word()];
    require(weight.is_float() && entry.gradient.is_float(), "a weight or gradient is not a float");
    require(entry.gradient.same_shape(weight), "a gradient's shape is not its weight's");
    entry.rate = scalar(), entry.decay = scalar();
    entry.weight.master = like(weight, weight.type != Type::kFloat32);
    const bool is_adam = entry.rule == Rule::kAdam;
    entry.m = moment(weight, true);
    entry.v = moment(weight, is_adam || entry.rule == Rule::kLamb);
    entry.max_v = moment(weight, is_adam && plan.adam.amsgrad);
    entry.direction = like(weight, entry.rule == Rule::kMomentum);
    const Size neurons_at = word();
    entry.matrices.resize(count());
    for (Matrix& each : entry.matrices) {
      each = matrix(weight.size);
      const Size first = word();
      if (plan.muon.neuron_beta < 0) continue;
      const Tensor neurons = arguments_.of_type(neurons_at, Type::kFloat32, "state is not float32");
      require(first >= 0 && first <= neurons.size - each.shape.rows,
              "NorMuon's state is too small");
      each.neurons = neurons.floats() + first;
    }
    return entry;
  }

  Matrix matrix(Size limit) {
    const Shape shape{within(1, kLongestSide), within(1, kLongestSide)};
    Matrix matrix{shape, single(), nullptr, std::vector<Run>(count())};
    Size rows = 0;
    for (Run& run : matrix.runs) {
      run = {within(0, limit), within(1, shape.rows), within(shape.columns, limit)};
      const Size spare = limit - run.offset - shape.columns;
      require(spare >= 0 && run.rows - 1 <= spare / run.stride, "a matrix leaves its parameter");
      rows += run.rows;
    }
    require(rows == shape.rows, "a matrix lacks rows");
    return matrix;
  }

  // A float32 tensor of the weight's shape. The index is there whether it is `needed` or not.
  float* like(const Tensor& weight, bool needed) {
    const Size index = word();
    if (!needed) return nullptr;
    const Tensor tensor = arguments_.of_type(index, Type::kFloat32, "state is not float32");
    require(tensor.same_shape(weight), "the shape of some state is not its weight's");
    return tensor.floats();
  }

  Moment moment(const Tensor& weight, bool needed) {
    const Size start = within(-1, INT64_MAX / 8);
    return {like(weight, needed && start < 0), file_, start};
  }

  // A setting that is either the only element of a tensor, or a constant.
  double scalar() {
    const Size index = word();
    const double constant = real();
    if (index < 0) return constant;
    const Tensor tensor = arguments_.of_type(index, Type::kFloat32, "a setting is not float32");
    require(tensor.size == 1, "a setting is not one number");
    return *tensor.floats();
  }

  std::int32_t* counter() {
    const Size index = word();
    if (index < 0) return nullptr;
    const Tensor tensor = arguments_.of_type(index, Type::kInt32, "a counter is not int32");
    require(tensor.size == 1, "a counter is not one number");
    return static_cast<std::int32_t*>(tensor.data);
  }

  Size word() {
    require(next_ < words_.size, "the plan is too short");
    return static_cast<const Size*>(words_.data)[next_++];
  }

  Size within(Size low, Size high) {
    const Size value = word();
    require(low <= value && value <= high, "a number of the plan is out of range");
    return value;
  }

  double real() {
    const Size bits = word();
    double value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  float single() { return real(); }
  bool flag() { return word() != 0; }
  Size count() { return within(0, words_.size); }

  const Arguments& arguments_;
  const Tensor words_;
  Size next_ = 0;
  File file_;
};

}  // namespace

Entry::Room Entry::room() const {
  const bool converts = gradient.type != Type::kFloat32;
  if (!converts && !m.in_file() && !v.in_file() && !max_v.in_file()) return {};
  const Size chunk = std::min(kChunk, gradient.size);
  float* first = scratch().floats(4 * chunk);
  return {first, first + chunk, first + 2 * chunk, first + 3 * chunk};
}

Plan read_plan(const Arguments& arguments) {
  Plan plan = Reader(arguments).plan();
  require(plan.step, "the plan has no step counter");
  return plan;
}

Iteration read_iteration(const Arguments& arguments) { return Reader(arguments).iteration(); }

}  // namespace mso
