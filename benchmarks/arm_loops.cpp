// The register tiles, for arm_loops.py to find their inner loops.
#include <mylib/integer_tile.h>

#include "../mylib/kernels/conv/window_tile.h"

namespace mylib {

template void multiply_tile<FloatProduct, kTileVectors, kTileCols, Unit::kDepth>(const Tile&,
                                                                                 Prefetcher&);
template void multiply_tile<FloatProduct, kTileVectors, kTileCols, Unit::kCols>(const Tile&,
                                                                                Prefetcher&);
template void multiply_tile<FloatProduct, kTileVectors, kTileCols, Unit::kUnknown>(const Tile&,
                                                                                   Prefetcher&);
template void multiply_windows<kTileVectors, kTileCols>(const WindowTile&, Prefetcher&);
template void multiply_runs<kTileCols, false>(InputRuns, int64_t, int64_t, int64_t,
                                              const WeightRuns&, float*);

}  // namespace mylib
