#include "tools/command/checkpoint/safetensors.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <sstream>

#include "tests/intended/refusal.hpp"
#include "tools/command/checkpoint/trained.hpp"

namespace xray::checkpoint {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

std::string file_of(const std::string& header, const std::string& values) {
  std::string bytes;
  for (int i = 0; i < 8; ++i) bytes += static_cast<char>(header.size() >> 8 * i);
  return bytes + header + values;
}

std::string file_of(const std::string& dtype, const std::string& shape, const std::string& values) {
  return file_of(R"({"t": {"dtype": ")" + dtype + R"(", "shape": )" + shape +
                     R"(, "data_offsets": [0, )" + std::to_string(values.size()) + "]}}",
                 values);
}

std::vector<double> values_in(const std::string& bytes) {
  std::istringstream file(bytes);
  return read_tensor(file, read_entries(file).at("t")).values;
}

TEST(Safetensors, DecodesEachFloatingType) {
  EXPECT_THAT(values_in(file_of("F64", "[]", "\0\0\0\0\0\0\xf8\xbf"s)), ElementsAre(-1.5));
  EXPECT_THAT(values_in(file_of("F32", "[1, 1]", "\0\0\xc0\x3f"s)), ElementsAre(1.5));
  EXPECT_THAT(values_in(file_of("BF16", "[2]", "\x81\x3f\0\xc0"s)), ElementsAre(1 + 0x1p-7, -2));
  EXPECT_THAT(values_in(file_of("F16", "[5]", "\x01\x3c\x01\x80\xff\x7b\0\x7c\0\x7e"s)),
              ElementsAre(1 + 0x1p-10, -0x1p-24, 65504, INFINITY, testing::IsNan()));
  EXPECT_REFUSED("quantization", values_in(file_of("I8", "[1]", "a")));
}

TEST(Safetensors, EveryTruncationIsRefused) {
  const std::string whole = safetensors_bytes({{"t", {{2}, {0.5, -3}}}});
  EXPECT_THAT(values_in(whole), ElementsAre(0.5, -3));
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_REFUSED("cut short", values_in(whole.substr(0, size)));
  }
  EXPECT_REFUSED("damaged", values_in(whole + "x"));
}

TEST(Safetensors, AHeaderThatLiesIsRefused) {
  EXPECT_REFUSED("the limit is", values_in("\xff\xff\xff\xff\xff\xff\xff\xff{}"));
  EXPECT_REFUSED("does not match", values_in(file_of("F32", "[2]", "abcd")));
  EXPECT_REFUSED("does not match", values_in(file_of("F32", "[4294967296, 4294967296]", "")));
  EXPECT_REFUSED("not a count", values_in(file_of("F32", "[-1]", "abcd")));
  EXPECT_REFUSED("damaged", values_in(file_of(R"({"t": 1})", "")));
  const std::string entry = R"({"dtype": "F32", "shape": [], "data_offsets": [0, 4]})";
  EXPECT_REFUSED("overlap",
                 values_in(file_of(R"({"t": )" + entry + R"(, "u": )" + entry + "}", "abcd")));
}

TEST(IndexOfShards, NamesFilesOfItsOwnFolderOnly) {
  EXPECT_THAT(shards_in_index(R"({"weight_map": {"a": "1.safetensors", "b": "1.safetensors"}})"),
              ElementsAre("1.safetensors"));
  EXPECT_REFUSED("its own folder", shards_in_index(R"({"weight_map": {"a": "../1.safetensors"}})"));
  EXPECT_REFUSED("its own folder", shards_in_index(R"({"weight_map": {"a": "1.bin"}})"));
  EXPECT_REFUSED("damaged", shards_in_index("{}"));
}

// Found by tools/develop/fuzz/safetensors.cpp. The system would open the name up to the NUL.
TEST(IndexOfShards, RefusesANameWithANul) {
  EXPECT_REFUSED("not a .safetensors file",
                 shards_in_index(R"({"weight_map": {"a": "m\u0000.safetensors"}})"));
}

}  // namespace
}  // namespace xray::checkpoint
