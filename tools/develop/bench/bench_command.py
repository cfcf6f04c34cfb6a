"""What `token-xray report` takes, and what one assertion adds to a user's compile time."""

import os
import statistics
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PREFIX = Path(os.environ["TOKEN_XRAY_PREFIX"])

STEP = """
template <class Model> void step(Model& model, const std::vector<std::vector<int64_t>>& all) {
  const torch::Tensor ids = torch::tensor(all[0]).unsqueeze(0);
  torch::cross_entropy_loss(model.forward(ids)[0], ids[0]).backward();
}
"""
WITHOUT = f"""#include <gtest/gtest.h>
#include <torch/torch.h>
{STEP}
TEST(A, B) {{ torch::nn::EmbeddingImpl m(9, 9); step(m, {{{{1, 2}}}}); EXPECT_TRUE(&m); }}
"""
WITH = f"""#include <token_xray/gtest.hpp>
{STEP}
TEST(A, B) {{ EXPECT_TOKEN_MEAN(xray::measure(step<xray::Probe>)); }}
"""


def seconds(command: list[str], source: str = "", repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(command, input=source, text=True, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def show(what: str, value: float, target: str = "") -> None:
    print(f"  {what:<60} {value:9.3g} s      {target and 'target: ' + target}", flush=True)


def main() -> None:
    show("token-xray report", seconds(["token-xray", "report"]), "5")
    folders = [ROOT / "include", *ROOT.glob("*/include"), PREFIX / "include"]
    folders.append(PREFIX / "include/torch/csrc/api/include")
    compiler = ["g++", "-std=c++20", "-xc++", "-c", "-", "-o", os.devnull]
    compiler += [f"-I{folder}" for folder in folders]
    show("g++ on a test with LibTorch and GoogleTest", seconds(compiler, WITHOUT, 1))
    show("g++ on the same step under EXPECT_TOKEN_MEAN", seconds(compiler, WITH, 1))


if __name__ == "__main__":
    main()
