#include "formula.h"

#include "types.h"

// In the order of OPERATORS in hostler/preparation/formulas.py.
// clang-format off
enum {
  NUMBER, SIZE, AXIS, INPUT, IF, UNLESS, NEG, POS, ABS, INVERT,
  ADD, SUB, MUL, FLOORDIV, MOD, POW, LSHIFT, RSHIFT, AND, OR, XOR,
  EQ, NE, LT, LE, GT, GE, MAX,
};
// clang-format on
enum { MAX_DEPTH = 128 };

// Python's ints do not overflow. These are wide enough for a product of two of any dtype's.
typedef struct {
  __int128 number;
  bool is_valid;
} Value;

static const Value INVALID = {0, false};

static Value valid(__int128 number) { return (Value){number, true}; }

static Value checked(int code, __int128 a, __int128 b) {
  __int128 y;
  const bool overflows = code == ADD   ? __builtin_add_overflow(a, b, &y)
                         : code == SUB ? __builtin_sub_overflow(a, b, &y)
                                       : __builtin_mul_overflow(a, b, &y);
  return overflows ? INVALID : valid(y);
}

// As in Python, but that a division by 0 gives 0.
static Value divided(int code, __int128 a, __int128 b) {
  if (b == -1 && code == FLOORDIV) return checked(SUB, 0, a);
  if (b == 0 || b == -1) return valid(0);
  const bool was_rounded_up = a % b && (a < 0) != (b < 0);
  return valid(code == FLOORDIV ? a / b - was_rounded_up : a % b + was_rounded_up * b);
}

// `factor * base ** exponent`. A fraction is not valid.
static Value scaled_power(__int128 factor, __int128 base, __int128 exponent) {
  if (exponent < 0 && base != 1 && base != -1) return INVALID;
  // By then a power has overflowed, or only its sign can change.
  if (exponent < 0 || exponent > 128) exponent = 128 + (exponent & 1);
  Value y = valid(factor);
  while (y.is_valid && exponent--) y = checked(MUL, y.number, base);
  return y;
}

static Value binary(int code, __int128 a, __int128 b) {
  switch (code) {
    case FLOORDIV:
    case MOD:
      return divided(code, a, b);
    case POW:
      return scaled_power(1, a, b);
    case LSHIFT:
      return scaled_power(a, 2, b < 0 ? 0 : b);
    case RSHIFT:
      return valid(a >> (b < 0 ? 0 : b > 127 ? 127 : b));
    case AND:
      return valid(a & b);
    case OR:
      return valid(a | b);
    case XOR:
      return valid(a ^ b);
    case EQ:
    case NE:
      return valid((a == b) == (code == EQ));
    case LT:
    case GE:
      return valid((a < b) == (code == LT));
    case GT:
    case LE:
      return valid((a > b) == (code == GT));
    case MAX:
      return valid(a > b ? a : b);
    default:
      return checked(code, a, b);
  }
}

static Value scalar(const hostler_array* input, Scope* scope) {
  uint64_t element = 0;
  if (input->rank || !is_integer(input->dtype) || scope->status) return INVALID;
  if (input->buffer) scope->status = hostler_read(input, &element, sizeof element);
  return valid(integer_at(input->dtype, input->buffer ? &element : input->data));
}

// Past the end it gives -1, which is no operator and no position.
static int64_t next_word(Formula* rest) {
  if (!rest->count) return -1;
  --rest->count;
  return *rest->words++;
}

static Value leaf(int code, Formula* rest, Scope* scope) {
  const int64_t word = next_word(rest);
  if (code == NUMBER) return valid(word);
  if (code == SIZE) return (size_t)word < scope->size_count ? valid(scope->sizes[word]) : INVALID;
  if ((size_t)word >= scope->input_count) return INVALID;
  const hostler_array* input = &scope->inputs[word];
  if (code == INPUT) return scalar(input, scope);
  const size_t axis = (size_t)next_word(rest);
  return axis < input->rank ? valid(input->shape[axis]) : INVALID;
}

static Value term(Formula* rest, Scope* scope, int depth) {
  const int64_t code = next_word(rest);
  if (code < 0 || code > MAX || depth > MAX_DEPTH) return INVALID;
  if (code <= INPUT) return leaf((int)code, rest, scope);
  const Value a = term(rest, scope, depth + 1);
  if (code >= NEG && code <= INVERT) {
    if (!a.is_valid || code == POS || (code == ABS && a.number >= 0)) return a;
    return checked(SUB, code == INVERT ? -1 : 0, a.number);
  }
  const Value b = term(rest, scope, depth + 1);
  if (!a.is_valid) return INVALID;
  if (code <= UNLESS) return (a.number != 0) == (code == IF) ? b : valid(0);
  return b.is_valid ? binary((int)code, a.number, b.number) : INVALID;
}

bool evaluate(Formula formula, Scope* scope, int64_t* value) {
  const Value y = term(&formula, scope, 0);
  *value = (int64_t)y.number;
  return y.is_valid && y.number == *value && !scope->status;
}
