#include "tools/command/checkpoint/lengths.hpp"

#include <gmock/gmock.h>

#include "tests/intended/refusal.hpp"

namespace xray::checkpoint {
namespace {

using testing::ElementsAre;

constexpr std::array kForms{
    "5\n9\n3\n",
    "5,9,3",
    "5, 9, 3,\n",
    "5 9  3",
    "5;9;3\n",
    "5\t9\n3\n",
    "5.0\n9,0;\n3e0;\n",
    "# lengths, as of 2024\n\n5\n\n9\n3\n\n",
    "length\n5\n9\n3\n",
    "anything\n\"5\"\n\"9\"\n\"3\"\n",
    "id,length\n0,5\n1,9\n2,3\n",
    "Lengths of one batch\n\n Seq Len ;id\n5;a\n;\n9;b\n3;c\n",
    "text,n_tokens\n\"a, \"\"b\"\"\n7\",5\nc,9\nd,3\n",
    ",size\n0,5\n1,9\n2,3\n",
    "id length\n1 5\n2 9\n3 3\n",
    "id,length,text\n1,5,a;b\tc\n2,9,d\n3,3,e\n",
    "Lengths\nid;length\n1;5\n2;9\n3;3\n",
    "[5, 9, 3]",
    "[\n  5,\n  9.0,\n  3\n]\n",
    "{\"lengths\": [5, 9, 3]}",
    "[{\"length\": 5}, {\"length\": 9}, [7, 7, 7]]",
    "{\"length\": 5}\n\n{\"length\": 9}\n{\"input_ids\": [4, 0, 4]}",
    "[1,1,1,1,1]\n9\n{\"input_ids\": [4, 4, 4, 0], \"attention_mask\": [1, 1, 1, 0]}\n"};

std::string with_line_ends(std::string_view text, std::string_view end) {
  std::string changed;
  for (const char c : text) changed += c == '\n' ? std::string(end) : std::string(1, c);
  return changed;
}

std::string as_utf16(std::string_view text, bool little) {
  std::string wide = little ? "\xff\xfe" : "\xfe\xff";
  for (const char c : text) wide += little ? std::string{c, '\0'} : std::string{'\0', c};
  return wide;
}

TEST(Lengths, EveryFormGivesTheSameHoweverItIsSaved) {
  for (const std::string form : kForms) {
    const std::string windows = with_line_ends(form, "\r\n");
    for (const std::string& saved :
         {form, windows, with_line_ends(form, "\r"), "\xef\xbb\xbf" + windows, "\n \n" + form,
          as_utf16(windows, true), as_utf16(form, false)}) {
      SCOPED_TRACE(testing::PrintToString(saved));
      EXPECT_THAT(parse_lengths(saved), ElementsAre(5, 9, 3));
    }
  }
}

TEST(Lengths, AColumnOrMemberCanBeNamed) {
  EXPECT_THAT(parse_lengths("length,prompt\n9,2\n8,3\n", "Prompt"), ElementsAre(2, 3));
  EXPECT_THAT(parse_lengths(R"({"length": 9, "ids": [1, 2]})", "ids"), ElementsAre(2));
  EXPECT_THAT(parse_lengths("编号,长度\n1,9\n", "长度"), ElementsAre(9));
  EXPECT_REFUSED("none is size", parse_lengths("length,prompt\n9,2\n", "size"));
  EXPECT_REFUSED("no header", parse_lengths("9\n8\n", "size"));
  EXPECT_REFUSED("item 1 has no size", parse_lengths(R"({"length": 9})", "size"));
}

TEST(Lengths, NothingDoubtfulIsGuessed) {
  for (const auto& [file, words] : std::vector<std::pair<std::string, std::string>>{
           {"", "no lengths"},
           {"length\n", "no lengths"},
           {"[]", "no lengths"},
           {"5\n0\n", "line 2 has 0 for a length"},
           {"-5\n9\n", "line 1 has -5 for a length"},
           {"5\n9.5\n", "line 2 has 9.5"},
           {"5\nnine\n", "line 2 has nine"},
           {"NaN\n9\n", "line 1 has NaN"},
           {"inf\n9\n", "line 1 has inf"},
           {"#DIV/0!\n9\n", "line 1 has #DIV/0!"},
           {"length\nfive\n9\n", "line 2 has five"},
           {"size\nfive\n9\n", "line 2 has five"},
           {"5\n1 200\n", "line 2 has 1 200, which can be read in two ways"},
           {"// lengths\n[5, 9]", "JSON with other text above it"},
           {"id,length\n0,\n1,9\n", "line 2 has nothing"},
           {"5\n1,024\n", "line 2 has 1,024, which can be read in two ways"},
           {"5\n1.000\n", "line 2 has 1.000, which can be read in two ways"},
           {"0,5\n1,9\n2,3\n", "without a header"},
           {"id,size\n0,5\n", "names the columns id, size"},
           {"length,Length\n5,9\n", "two columns named"},
           {"id,length\n0,5,9\n", "line 2 has 3 cells"},
           {"id,length\na,5\nb,9\nTotal,14\n", "line 4 is a total"},
           {"length\n\"5\n9\n", "never closed"},
           {"[5, 9", "cut short"},
           {"[5, true]", "item 2 has true"},
           {"{\"length\": 5}\n{\"len", "line 2: the JSON is damaged"},
           {"{\"length\": 5}\n{\"text\": \"a\"}\n", "line 2 has neither"},
           {std::string("PK\3\4\0\0", 6), "not a text file"}}) {
    SCOPED_TRACE(file);
    EXPECT_REFUSED(words, parse_lengths(file));
  }
}

TEST(Lengths, LimitsHold) {
  EXPECT_THAT(parse_lengths("4194303,1"), ElementsAre(4194303, 1));
  EXPECT_REFUSED("pass that at line 2", parse_lengths("4194303\n2\n"));
  EXPECT_REFUSED("pass that at item 1", parse_lengths("[1e300]"));
  EXPECT_REFUSED("nested more than 32", parse_lengths(std::string(100'000, '[')));
}

}  // namespace
}  // namespace xray::checkpoint
