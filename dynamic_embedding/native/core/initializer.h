// A new row is a pure function of the table's seed and the key, on every CPU. Tests pin its values.
#pragma once

#include <cmath>
#include <cstring>

#include "hash.h"

namespace de {

enum class Distribution { kConstant, kUniform, kNormal, kTruncatedNormal };

// Row values are `mean + spread * noise`. Uniform noise lies in (-1, 1); normal noise is standard,
// cut at two deviations when truncated.
struct Initializer {
  Distribution distribution = Distribution::kConstant;
  std::vector<float> mean;  // One for each place in a row.
  float spread = 0;
  uint64_t seed = 0;

  void Fill(Key key, float* row, size_t width) const {
    const uint64_t stream = Mix64(Mix64(key) + seed);
    const auto fill = [&](auto noise) {
      float* __restrict out = row;
      const float* __restrict center = mean.data();
      const float scale = spread;
      const int count = width;
      for (int i = 0; i < count; ++i) out[i] = center[i] + scale * noise(Uniform(stream, i));
    };
    switch (distribution) {
      case Distribution::kConstant:
        return void(std::memcpy(row, mean.data(), width * sizeof(float)));
      case Distribution::kUniform:
        return fill([](float u) { return u; });
      case Distribution::kNormal: {
        int is_far = 0;  // Few rows have a value in the tails, which cost as much as the rest.
        fill([&](float u) {
          is_far |= std::fabs(u) > kNoTailWithin;
          return Quantile<false>(u);
        });
        if (is_far) fill([](float u) { return Quantile<true>(u); });
        return;
      }
      case Distribution::kTruncatedNormal:
        return fill([](float u) { return Quantile<false>(u * 0.95449968f); });
    }
  }

 private:
  static constexpr float kNoTailWithin = 0.9966f;  // There `w` in Quantile is 4.993.

  static uint32_t Mix32(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
  }

  // An odd multiple of 2^-24 in (-1, 1).
  static float Uniform(uint64_t stream, uint32_t place) {
    const uint32_t low = stream, high = stream >> 32;
    const uint32_t bits = Mix32(Mix32(low + place * 0x9e3779b9U) ^ high);
    return static_cast<float>((static_cast<int32_t>(bits) >> 7) | 1) * 0x1p-24f;
  }

  // The natural logarithm of a positive float. The C library's differs between systems and does
  // not vectorise.
  static float Log(float x) {
    int32_t bits;
    std::memcpy(&bits, &x, sizeof bits);
    const int32_t exponent = (bits - 0x3f3504f3) >> 23;  // Leaves a mantissa near one.
    bits -= exponent * (1 << 23);
    std::memcpy(&x, &bits, sizeof bits);
    const float s = (x - 1) / (x + 1), s2 = s * s;
    return exponent * 0.69314718f + 2 * s * (1 + s2 * (1.f / 3 + s2 * (1.f / 5 + s2 * (1.f / 7))));
  }

  template <class... Rest>
  static float Polynomial(float x, float constant, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return constant;
    } else {
      return constant + x * Polynomial(x, rest...);
    }
  }

  // The standard normal's quantile at (u + 1) / 2, with the coefficients of M. Giles's
  // single-precision approximation of the inverse error function.
  template <bool kWithTails>
  static float Quantile(float u) {
    const float w = std::fabs(Log((1 - u) * (1 + u)));
    const float body = Polynomial(w - 2.5f, 1.50140941f, 0.246640727f, -0.00417768164f,
                                  -0.00125372503f, 0.00021858087f, -4.39150654e-06f,
                                  -3.5233877e-06f, 3.43273939e-07f, 2.81022636e-08f);
    if (!kWithTails) return 1.41421356f * u * body;
    const float tail = Polynomial(std::sqrt(w) - 3, 2.83297682f, 1.00167406f, 0.00943887047f,
                                  -0.0076224613f, 0.00573950773f, -0.00367342844f, 0.00134934322f,
                                  0.000100950558f, -0.000200214257f);
    return 1.41421356f * u * (w < 5 ? body : tail);
  }
};

}  // namespace de
