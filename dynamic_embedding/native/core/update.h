#pragma once

#include <string>

#include "base.h"

namespace de {

// One optimizer step for one table. Gradients are scaled, then clipped; weights decay; then the
// rule moves them, in the order and by the formulas of Keras.
struct Update {
  std::string rule;
  Span<const float> settings;  // The rule's own, in the order update.cc reads them.
  float learning_rate = 0;
  int64_t step = 0;  // Steps taken before this one.
  float gradient_scale = 1;
  float clip_value = 0;  // Zero turns it off.
  float weight_decay = 0;
  int64_t trainer = 0;
};

}  // namespace de
