// Dropout of attention's weights. Each pass makes the mask again, a block at a time.
#pragma once

#include <mylib/matrix.h>
#include <mylib/uniform.h>

#include "head.h"

namespace mylib {

// For a block that is held as [keys, queries], whose rows are padded to whole vectors.
inline void drop(const Head& head, double rate, Span queries, Span keys, float* block,
                 int64_t stride) {
  const Vec threshold(rate), factor(rate < 1 ? 1 / (1 - rate) : 0);
  for (int64_t q = 0; q < queries.size(); q += kLanes) {
    float seeds[2 * kLanes] = {};
    const Matrix own =
        head.seeds.block(queries.begin + q, std::min(kLanes, queries.size() - q), 0, 2);
    copy_to_floats(own.transposed(), seeds, kLanes);
    const Generator draw(load_vec(seeds), load_vec(seeds + kLanes));
    float* at = block + q;
    // A product, as in eager, so that a NaN stays one.
    for (int64_t k = keys.begin; k < keys.end; ++k, at += stride)
      store_vec(at, load_vec(at) * (factor & (draw(uint32_t(k)) >= threshold)));
  }
}

}  // namespace mylib
