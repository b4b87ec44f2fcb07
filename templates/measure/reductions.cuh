// Reductions over intervals. A reducer's state is made `empty` or `of` one term, and absorbs others with `merge`.

// Half the distance between the compute type's numbers, as a share of them. In fp64 the reference errs as much again.
constexpr double ROUNDOFF = IN_FP64 ? 0x1p-52 : 0x1p-24;
constexpr double LARGEST = IN_FP64 ? 0x1.fffffffffffffp1023 : 0x1.fffffep127, PRECISION = IN_FP64 ? 0x1p53 : 0x1p24;
constexpr Index MOST_INDEX = 0x7fffffffffffffff, LEAST_INDEX = -MOST_INDEX - 1;

// Summing `count` terms loses at most this share of their magnitudes, if no term passes through more additions than
// `chain`. Up to 1024 terms that is any order. Unlike a product's, these errors may all have one sign.
__device__ inline double summing_loss(Index count) {
  const double chain = fmin(double(count), 1024 + count / 512.0);
  return expm1((chain + 2) * ROUNDOFF);
}

// The greatest power of two that divides a number.
__device__ inline double grain_of(double value) {
  const Word64 bits = __double_as_longlong(fabs(value));
  if (value == 0 || !(fabs(value) < infinity())) return value == 0 ? infinity() : 0;
  return bits << 12 ? fabs(value) - __longlong_as_double(bits & (bits - 1)) : fabs(value);
}

// One NaN makes any reduction of real numbers NaN.
struct Nans {
  bool is_possible, is_sure;

  __device__ static Nans of(const Range& term) { return {term.may_be_nan, !(term.low <= term.high)}; }
  __device__ void merge(const Nans& other) { is_possible |= other.is_possible, is_sure |= other.is_sure; }
  __device__ Reduced result(double exact, double low, double high) const {
    // NVRTC 13.0 crashes if these are the two sides of a conditional expression.
    if (is_sure) return {Range{not_a_number(), infinity(), -infinity(), true}};
    return {between(exact, low, high, is_possible)};
  }
};

template <class Term>
struct Sum;

template <>
struct Sum<Range> {
  double exact;
  double low_gains, low_losses, high_gains, high_losses;  // the magnitudes of the positive ends, and of the negative
  double grain;                                           // that divides every term, or 0 if one is uncertain
  Nans nans;

  __device__ static Sum empty() { return {0, 0, 0, 0, 0, infinity()}; }
  __device__ static Sum of(const Range& term, Index) {
    const double low = term.low, high = term.high, grain = low == high ? grain_of(low) : 0;
    return {term.exact, fmax(low, 0.0), fmax(-low, 0.0), fmax(high, 0.0), fmax(-high, 0.0), grain, Nans::of(term)};
  }
  __device__ void merge(const Sum& other) {
    exact += other.exact;
    low_gains += other.low_gains, low_losses += other.low_losses;
    high_gains += other.high_gains, high_losses += other.high_losses;
    grain = fmin(grain, other.grain);
    nans.merge(other.nans);
  }
  __device__ Reduced result(Index, Index count) const {
    // In any order, every partial sum is a multiple of the grain between the losses and the gains.
    const double loss = fmax(high_gains, low_losses) < grain * PRECISION ? 0 : summing_loss(count);
    const double most = high_gains * (1 + loss), least = low_losses * (1 + loss), kept = 1 / (1 + loss);
    const bool overflows = most > LARGEST, underflows = least > LARGEST;
    const Nans all = {nans.is_possible || (overflows && underflows), nans.is_sure};
    return all.result(exact, underflows ? -infinity() : low_gains * kept - least,
                      overflows ? infinity() : most - high_losses * kept);
  }
};

template <>
struct Sum<Whole> {
  Whole total;

  __device__ static Sum empty() { return {}; }
  __device__ static Sum of(const Whole& term, Index) { return {term}; }
  __device__ void merge(const Sum& other) {
    const auto add = [](Word64 x, Word64 y) { return IN_FP32 || IN_FP64 ? Index(x + y) : Index(int(x + y)); };
    total = {add(total.exact, other.total.exact), add(total.low, other.total.low), add(total.high, other.total.high)};
  }
  __device__ Reduced result(Index, Index) const { return {Range(), total}; }
};

// SIGN is 1 for a maximum and -1 for a minimum. Over no terms, one of integers is the far end of their BITS.
template <class Term, int SIGN, int BITS>
struct Extreme;

template <int SIGN, int BITS>
struct Extreme<Range, SIGN, BITS> {
  double exact, low, high;
  Nans nans;

  __device__ static double best(double x, double y) { return x != x || SIGN * x > SIGN * y ? x : y; }
  __device__ static Extreme empty() { return {-SIGN * infinity(), -SIGN * infinity(), -SIGN * infinity()}; }
  __device__ static Extreme of(const Range& term, Index) { return {term.exact, term.low, term.high, Nans::of(term)}; }
  __device__ void merge(const Extreme& other) {
    exact = best(exact, other.exact), low = best(low, other.low), high = best(high, other.high);
    nans.merge(other.nans);
  }
  __device__ Reduced result(Index, Index) const { return nans.result(exact, low, high); }
};

template <int SIGN, int BITS>
struct Extreme<Whole, SIGN, BITS> {
  Whole value;

  __device__ static Index best(Index x, Index y) { return (x > y) == (SIGN > 0) ? x : y; }
  __device__ static Extreme empty() { return {whole((SIGN > 0 ? LEAST_INDEX : MOST_INDEX) >> (64 - BITS))}; }
  __device__ static Extreme of(const Whole& term, Index) { return {term}; }
  __device__ void merge(const Extreme& other) {
    value = {best(value.exact, other.value.exact), best(value.low, other.value.low), best(value.high, other.value.high)};
  }
  __device__ Reduced result(Index, Index) const { return {Range(), value}; }
};

// A sum of exponentials, relative to that of its greatest term.
struct Exponentials {
  double peak, sum;

  __device__ void merge(const Exponentials& other) {
    const double ratio = peak == other.peak ? 1 : exp(-fabs(peak - other.peak));
    sum = peak < other.peak ? sum * ratio + other.sum : sum + other.sum * ratio;
    peak = fmax(peak, other.peak);
  }
  __device__ double logarithm() const { return peak + log(sum); }
};

struct LogSumExp {
  Exponentials exact, low, high;
  Nans nans;

  __device__ static LogSumExp empty() { return { {-infinity(), 0}, {-infinity(), 0}, {-infinity(), 0} }; }
  __device__ static LogSumExp of(const Range& term, Index) {
    return { {term.exact, 1}, {term.low, 1}, {term.high, 1}, Nans::of(term)};
  }
  __device__ void merge(const LogSumExp& other) {
    exact.merge(other.exact), low.merge(other.low), high.merge(other.high);
    nans.merge(other.nans);
  }
  // A share of the sum is a distance in its logarithm. Each addition may come with a rescaling, by an approximate
  // exponential. The exponents' roundings, on average, and the logarithm's own error grow as log(count) does.
  __device__ static double error(double value, Index count) {
    if (!(fabs(value) < infinity())) return 0;
    return 4 * summing_loss(count) + APPROXIMATION * log(double(count)) + ROUNDOFF * fabs(value);
  }
  __device__ Reduced result(Index, Index count) const {
    const double least = low.logarithm(), most = high.logarithm();
    return nans.result(exact.logarithm(), least - error(least, count), most + error(most, count));
  }
};

// Keys are integers that order as terms do in an argmax, or with a SIGN of -1 in an argmin. NaN is the greatest.
template <int SIGN>
__device__ inline Whole keys_of(const Whole& term) {
  return SIGN > 0 ? term : Whole{~term.exact, ~term.high, ~term.low};
}

template <int SIGN>
__device__ inline Whole keys_of(const Range& term) {
  const auto key = [](double value) {
    const Index magnitude = __double_as_longlong(fabs(value));
    return value != value ? MOST_INDEX : SIGN * value < 0 ? -magnitude : magnitude;
  };
  if (!(term.low <= term.high)) return whole(MOST_INDEX);
  const double worst = SIGN > 0 ? term.low : term.high, best = SIGN > 0 ? term.high : term.low;
  return {key(term.exact), key(worst), term.may_be_nan ? MOST_INDEX : key(best)};
}

template <int SIGN>
struct Position {
  Rank exact, bar;        // the best by the terms' exact values, and by their worst
  Rank first, runner_up;  // the two best by their best values

  __device__ static Position empty() {
    const Rank none = {LEAST_INDEX, ~Word64(0)};
    return {none, none, none, none};
  }
  template <class Term>
  __device__ static Position of(const Term& term, Word64 index) {
    const Whole keys = keys_of<SIGN>(term);
    return { {keys.exact, index}, {keys.low, index}, {keys.high, index}, empty().runner_up};
  }
  __device__ static Rank better(const Rank& x, const Rank& y) { return x.beats(y) ? x : y; }
  __device__ void merge(const Position& other) {
    runner_up = first.beats(other.first) ? better(runner_up, other.first) : better(first, other.runner_up);
    first = better(first, other.first), exact = better(exact, other.exact), bar = better(bar, other.bar);
  }
  // Where two terms can win, arithmetic on the answer takes it to be any index.
  __device__ Reduced result(Index first_answer, Index count) const {
    const Whole open = {Index(exact.index), first_answer, first_answer + count - 1};
    return {Range(), !count || bar.beats(runner_up) ? whole(bar.index) : open, bar};
  }

  // Returns the answer that was found if its term can win, and otherwise a right one.
  template <class Term>
  __device__ static Index nearest(const Reference& reference, const Reduced* results, const Place& at, Index found) {
    const Index number = Term::Cells::number(reference, at);
    const auto cell = Term::Cells::numbered(reference, number);
    const Index i = found - cell.first_answer();
    const bool can_win = 0 <= i && i < cell.size() &&
                         !results[number].bar.beats(of(Term::value(reference, cell.element(i)), found).first);
    return can_win ? found : results[number].whole.exact;
  }
};

// `shares` threads share the terms of each of `count` results. Their states lie share by share.
struct Folding {
  void* states;
  Index count, shares;
};

template <class Reducer, class Term>
struct Reduction {
  static_assert(sizeof(Reducer) <= {{ state_bytes }}, "the verifier allots so much");

  __device__ static void keep(const Reference& reference, const Folding& job, Reduced* results, Index i, const Reducer& state) {
    if (job.shares > 1) {
      static_cast<Reducer*>(job.states)[i] = state;
    } else {
      const auto cell = Term::Cells::numbered(reference, i);
      results[i] = state.result(cell.first_answer(), cell.size());
    }
  }

  __device__ static void fold(const Reference& reference, const Folding& job, Reduced* results) {
    for (Index i = first_index(); i < job.count * job.shares; i += index_step()) {
      const auto cell = Term::Cells::numbered(reference, i % job.count);
      Reducer state = Reducer::empty();
      for (Index term = i / job.count; term < cell.size(); term += job.shares)
        state.merge(Reducer::of(Term::value(reference, cell.element(term)), cell.first_answer() + term));
      keep(reference, job, results, i, state);
    }
  }

  // Merges, in place, the states of `earlier` shares into those of the job's fewer ones.
  __device__ static void merge(const Reference& reference, const Folding& job, Reduced* results, Index earlier) {
    for (Index i = first_index(); i < job.count * job.shares; i += index_step()) {
      Reducer state = Reducer::empty();
      for (Index other = i; other < job.count * earlier; other += job.count * job.shares)
        state.merge(static_cast<const Reducer*>(job.states)[other]);
      keep(reference, job, results, i, state);
    }
  }
};
{% for each in reductions %}
{% set operation, term = each.node.operation, "Whole" if trees[each.number].is_integer else "Range" %}
{% set sign = -1 if operation.endswith("min") else 1 %}

using Reducer_{{ each.number }} =
{%- if each.gives_index %} Position<{{ sign }}>;
{% elif operation == "sum" %} Sum<{{ term }}>;
{% elif operation == "logsumexp" %} LogSumExp;
{% else %} Extreme<{{ term }}, {{ sign }}, {{ 32 if each.term == "int32" else 64 }}>;
{% endif %}

extern "C" __global__ void fold_{{ each.number }}(Reference reference, Folding job) {
  Reduction<Reducer_{{ each.number }}, Term_{{ each.number }}>::fold(reference, job, reference.reduced[{{ each.number }}]);
}

extern "C" __global__ void merge_{{ each.number }}(Reference reference, Folding job, Index earlier) {
  Reduction<Reducer_{{ each.number }}, Term_{{ each.number }}>::merge(reference, job, reference.reduced[{{ each.number }}], earlier);
}
{% endfor %}
