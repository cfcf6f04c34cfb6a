#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "tests/intended/refusal.hpp"
#include "tests/xray/staged.hpp"
#include "xray/support/files.hpp"

namespace xray {
namespace {

namespace fs = std::filesystem;
using staged::Gradient;
using testing::HasSubstr;
using testing::ThrowsMessage;

class SavedReport : public testing::Test {
 protected:
  SavedReport() { fs::create_directory(folder); }
  ~SavedReport() override { fs::remove_all(folder); }

  int files() const { return std::distance(fs::directory_iterator(folder), {}); }

  const fs::path folder = testing::TempDir() + "/saved-report-" + std::to_string(getpid());
  const Report report = Gradient().train_offset(1, 0.02).train(kPadId, kPadId, 0.1).report();
};

TEST_F(SavedReport, LoadsWithTheSameNumbersAndVerdict) {
  for (const Report& saved : {report, Gradient().report({})}) {
    saved.save(folder / "report.json");
    const Report loaded = Report::load(folder / "report.json");
    EXPECT_EQ(loaded.to_json(), saved.to_json());
    EXPECT_EQ(check_token_mean(loaded).message, check_token_mean(saved).message);
  }
  EXPECT_EQ(Report::from_json(report.to_json()).weights(), report.weights());
  EXPECT_EQ(files(), 1);
}

// Lengths 5, 9, 3, 12 in two micro-batches, each averaged, and one target across a boundary.
TEST_F(SavedReport, Version1OpensWhole) {
  const Report loaded = Report::load(TEST_DATA "/report_v1.json");
  EXPECT_EQ(loaded.lengths(), (std::vector{5, 9, 3, 12}));
  EXPECT_EQ(loaded.split(), intended::microbatches(4, 2));
  EXPECT_NEAR(loaded.weights()[1][7], 1.0 / (2 * 13), 1e-15);
  EXPECT_NEAR(loaded.weights()[3][0], 1.0 / (2 * 14), 1e-15);
  EXPECT_THAT(staged::ids_of(check_token_mean(loaded)), testing::Contains("boundary-targets"));
  const auto before = nlohmann::json::parse(std::ifstream(TEST_DATA "/report_v1.json"));
  const auto after = nlohmann::json::parse(loaded.to_json());
  for (const auto& [key, value] : before.items()) EXPECT_EQ(after.at(key), value) << key;
}

TEST_F(SavedReport, RefusesBadJson) {
  const std::string text = report.to_json();
  const auto with = [&](const char* key, const nlohmann::json& value) {
    auto json = nlohmann::json::parse(text);
    json[key] = value;
    return Report::from_json(json.dump());
  };
  EXPECT_REFUSED("cut short", Report::from_json(text.substr(0, text.size() / 2)));
  EXPECT_REFUSED("not a Token X-ray report", Report::from_json("[1, 2]"));
  EXPECT_REFUSED("nested", Report::from_json(std::string(100'000, '[')));
  EXPECT_REFUSED("schemaVersion 99", with("schemaVersion", 99));
  EXPECT_REFUSED("damaged", with("lengths", {5}));
  EXPECT_REFUSED("damaged", with("weights", "none"));
  EXPECT_REFUSED("missing sequence", with("split", Split{{{8}}}));
  EXPECT_REFUSED("missing target", with("pooled", std::vector<std::vector<int>>{{48}}));
  EXPECT_REFUSED("absent.json", Report::load(folder / "absent.json"));
}

TEST_F(SavedReport, OpensAsWindowsSavesIt) {
  const std::string text = "\xEF\xBB\xBF\r\n" + report.to_json() + "\r\n\r\n";
  EXPECT_EQ(Report::from_json(text).weights(), report.weights());
}

TEST_F(SavedReport, AnUnwritablePathLeavesNothing) {
  EXPECT_THAT([&] { report.save(folder / "absent" / "report.json"); },
              ThrowsMessage<std::runtime_error>(HasSubstr("No such file or directory")));
  EXPECT_THAT([&] { report.save(folder); },
              ThrowsMessage<std::runtime_error>(HasSubstr("Is a directory")));
  EXPECT_EQ(files(), 0);
}

TEST_F(SavedReport, SavingThroughALinkKeepsTheLink) {
  detail::write_file(folder / "real.json", "old");
  fs::create_symlink("real.json", folder / "link.json");
  report.save(folder / "link.json");
  EXPECT_TRUE(fs::is_symlink(folder / "link.json"));
  EXPECT_EQ(detail::read_file(folder / "real.json"), report.to_json());
}

TEST_F(SavedReport, AFilePastTheLimitIsRefused) {
  detail::write_file(folder / "five", "12345");
  EXPECT_EQ(detail::read_file(folder / "five", 5), "12345");
  EXPECT_REFUSED("the limit is 4", detail::read_file(folder / "five", 4));
}

}  // namespace
}  // namespace xray
