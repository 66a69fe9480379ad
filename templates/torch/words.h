// Arithmetic and text as Python has them, for the expressions and messages of an argument list.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace kernelgen::native {

// Python sees the first two under these names. C++ has nothing closer to the third.
using IndexError = std::out_of_range;
using ValueError = std::invalid_argument;
using TypeError = std::invalid_argument;
using RuntimeError = std::runtime_error;

using Shape = std::vector<int64_t>;

inline std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) stream << (axis ? ", " : "") << shape[axis];
  return stream << ']';
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

inline std::string grouped(int64_t number) {
  std::string digits = std::to_string(number);
  for (int at = int(digits.size()) - 3; at > (number < 0); at -= 3) digits.insert(at, ",");
  return digits;
}

inline std::string formatted(const char* format, double number) {
  char digits[64];
  std::snprintf(digits, sizeof digits, format, number);
  return digits;
}

// The fp32 whose bits a fault's value holds.
inline float real_in(int64_t value) {
  const uint32_t bits = uint32_t(value);
  float real;
  std::memcpy(&real, &bits, sizeof real);
  return real;
}

// Unit separators divide `details` into subjects, and tabs divide those into `word=value` pairs.
inline std::string detail(const std::string& details, int64_t subject, const std::string& word) {
  std::istringstream lines(details);
  std::string line, pair;
  while (subject-- >= 0) std::getline(lines, line, '\x1f');
  for (std::istringstream pairs(line); std::getline(pairs, pair, '\t');) {
    if (pair.rfind(word + "=", 0) == 0) return pair.substr(word.size() + 1);
  }
  return "?";
}

inline int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) throw ValueError("a size is divided by zero");
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

inline int64_t modulo(int64_t a, int64_t b) { return a - floor_divide(a, b) * b; }
inline double divide(double a, double b) { return a / b; }
inline double power(double a, double b) { return std::pow(a, b); }

}  // namespace kernelgen::native
