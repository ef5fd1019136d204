"""clang's OpenMP runtime is not torch's, so its builds borrow torch's threads."""

import shutil

import pytest

from tests.helpers import python

pytestmark = pytest.mark.skipif(not shutil.which("clang++"), reason="there is no clang++")

KERNEL = """
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <mutex>

at::Tensor marked(const at::Tensor& x) {
  at::Tensor out = x.clone();
  std::mutex lock;
  at::parallel_for(0, x.numel(), 1, [&](int64_t begin, int64_t end) {
    const std::lock_guard held(lock);
    for (int64_t i = begin; i < end; ++i) {
      TORCH_CHECK_VALUE(x.data_ptr<float>()[i] >= 0, "item ", i, " is negative");
      out.data_ptr<float>()[i] += 1 + at::get_thread_num();
    }
  });
  return out;
}
"""


def test_each_thread_runs_its_own_share_once(tmp_path):
    (tmp_path / "marked.cpp").write_text(KERNEL)
    code = f"""
        import mylib, pytest, torch

        @mylib.fused_op("test::marked", examples=lambda: [(torch.zeros(3),)])
        def marked(x: torch.Tensor) -> torch.Tensor:
            return x.abs() * 2

        marked.cpp_kernel({str(tmp_path / "marked.cpp")!r})
        for threads, marks in (3, [1, 1, 2, 2, 3, 3]), (2, [1, 1, 1, 2, 2, 2]):
            torch.set_num_threads(threads)
            assert (got := marked(torch.zeros(6)).tolist()) == marks, got
        with pytest.raises(ValueError, match="item 3 is negative"):
            marked(torch.tensor([0.0, 0, 0, -1]))
    """
    python(code, CXX="clang++", MYLIB_CACHE_DIR=str(tmp_path))
