#include "tools/command/checkpoint/lengths.hpp"

#include <gmock/gmock.h>
#include <unistd.h>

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
    "5\t9\t3\n",
    "5.0\n9,0\n3.000000e+00\n",
    "5,\n9,\n3\n",
    "# lengths, as of 2024\n\n5\n\n9\n3\n\n",
    "length\n5\n9\n3\n",
    "\"Seq Len\"\n\"5\"\n\"9\"\n\"3\"\n",
    "id,length\n0,5\n1,9\n2,3\n",
    "Lengths of one batch\n\n Seq Len ;id\n5;a\n;\n9;b\n3;c\n",
    "text,n_tokens\n\"a, \"\"b\"\"\n7\",5\nc,9\nd,3\n",
    ",0\n0,5\n1,9\n2,3\n",
    "\t0\n0\t5\n1\t9\n2\t3\n",
    ",length\n0,5\n1,9\n2,3\n",
    "Seq Len\n5\n9\n3\n",
    "Lengths of batch 7\nlength\n5\n9\n3\n",
    "length,n_tokens\n5,5\n9,9\n3,3\n",
    "input_ids\n\"[4, 5, 6, 7, 8]\"\n\"[1,1,1,1,1,1,1,1,1]\"\n\"[ 4  5\n 16]\"\n",
    "\"[4, 5, 6, 7, 8]\"\n\"[1,1,1,1,1,1,1,1,1]\"\n\"[4, 5, 6]\"\n",
    ",0\n0,\"[4, 5, 6, 7, 8]\"\n1,[1 1 1 1 1 1 1 1 1]\n2,\"[4, 5, 6]\"\n",
    "{\"length\":[5,9,3]}",
    "{\"text\": [\"a\", \"b\", \"c\"], \"n_tokens\": [5, 9, 3]}",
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

TEST(Lengths, PaddingIsNotCounted) {
  EXPECT_THAT(
      parse_lengths(R"({"input_ids":[[4,5,6],[4,5,0]],"attention_mask":[[1,1,1],[1,1,0]]})"),
      ElementsAre(3, 2));
  for (const char* column : {"", "input_ids"}) {
    EXPECT_THAT(parse_lengths(R"({"input_ids":[4,5,0,0],"attention_mask":[1,1,0,0]})", column),
                ElementsAre(2));
    EXPECT_THAT(parse_lengths("input_ids,attention_mask\n\"[0, 4, 5]\",\"[0, 1, 1]\"\n", column),
                ElementsAre(2));
  }
  EXPECT_THAT(parse_lengths(R"({"input_ids":[4,5,0],"attention_mask":[true,true,false]})"),
              ElementsAre(2));
  const char* pair = R"({"chosen_input_ids":[4,0,0],"chosen_attention_mask":[1,0,0],
                         "attention_mask":[1,1,0],"prompt_ids":[4,5,6,7]})";
  EXPECT_THAT(parse_lengths(pair, "chosen_input_ids"), ElementsAre(1));
  EXPECT_THAT(parse_lengths(pair, "prompt_ids"), ElementsAre(4));
}

TEST(Lengths, APipeIsRead) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  ASSERT_EQ(write(ends[1], "5\n9\n3\n", 6), 6);
  close(ends[1]);
  EXPECT_THAT(load_lengths("/dev/fd/" + std::to_string(ends[0])), ElementsAre(5, 9, 3));
  close(ends[0]);
  EXPECT_REFUSED("no lengths", load_lengths("/dev/null"));
}

TEST(Lengths, InTheFlagACommaAlwaysSeparates) {
  EXPECT_THAT(parse_length_list("128,256"), ElementsAre(128, 256));
  for (const char* list : {"5,9,14", "5, 9, 14", "5 9 14", "5\r\n9\r\n14", "[5, 9, 14]"}) {
    EXPECT_THAT(parse_length_list(list), ElementsAre(5, 9, 14));
  }
  EXPECT_REFUSED("item 2 has 024", parse_length_list("1,024"));
  EXPECT_REFUSED("item 2 has nothing", parse_length_list("5,,3"));
  EXPECT_REFUSED("no lengths", parse_length_list(""));
}

TEST(Lengths, WhatOnlyResemblesADoubtfulFormIsRead) {
  EXPECT_THAT(parse_lengths("length,rating\n5,average\n"), ElementsAre(5));
  EXPECT_THAT(parse_lengths("128, 256"), ElementsAre(128, 256));
  EXPECT_THAT(parse_lengths("128,256,512"), ElementsAre(128, 256, 512));
  EXPECT_THAT(parse_lengths("id,length\n1,5\n2,9\n3,14\n"), ElementsAre(5, 9, 14));
  EXPECT_THAT(parse_lengths("id\n1\n2\n4\n", "id"), ElementsAre(1, 2, 4));
  EXPECT_THAT(parse_lengths("length,count\n5,2\n", "length"), ElementsAre(5));
}

TEST(Lengths, AColumnOrMemberCanBeNamed) {
  EXPECT_THAT(parse_lengths("length,prompt\n9,2\n8,3\n", "Prompt"), ElementsAre(2, 3));
  EXPECT_THAT(parse_lengths(R"({"length": 9, "ids": [1, 2]})", "ids"), ElementsAre(2));
  EXPECT_THAT(parse_lengths("编号,长度\n1,9\n", "长度"), ElementsAre(9));
  EXPECT_REFUSED("a column named size", parse_lengths("length,prompt\n9,2\n", "size"));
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
           {"size\nfive\n9\n", "line 1 has size"},
           {"17,5,1\n42,9,2\n", "line 1 has 3 cells, so this may be a table without a header"},
           {"17,5,1\n42,9\n", "without a header"},
           {"id\n1\n2\n3\n", "line 1 has id, and none of that is a length"},
           {",id\n0,1\n1,2\n", "--column NAME"},
           {"1,512", "line 1 has 1,512, which can be read in two ways"},
           {"1 512\n", "two ways"},
           {"1,512\n300\n", "without a separator for thousands"},
           {"5,1,024", "line 1 has 024"},
           {"5, 1,512", "two ways"},
           {"id,length\na,5\nb,9\nGrand Total,14\n", "line 4 is a total"},
           {"id,length\na,5\nMean,5\nb,9\n", "line 3 is a total or an average"},
           {"id,length\na,5\nb,9\nGesamt,14\n", "line 4 has the sum"},
           {"5\n9\n3\n17\n", "line 4 has the sum"},
           {"length,count\n5,100\n9,20\n", "as a histogram does"},
           {"length,n_tokens\n21,5\n", "different lengths in length and n_tokens"},
           {"id,length,score\n5,7\n", "line 2 has 2 cells"},
           {"input_ids\n4\n5\n", "which is no list"},
           {"input_ids\n[4 5 ... 8 9]\n", "shortened"},
           {R"({"input_ids":[4,5,0],"length":2})", "different lengths"},
           {R"({"input_ids":[4,5,0],"attention_mask":[1,1]})", "for each of its 3 ids"},
           {R"({"input_ids":[[4],[5]],"attention_mask":[[1]]})", "each of the 2 rows"},
           {R"({"tokens":[5,9,3]})", "could be lengths or the ids of one row"},
           {R"({"length":{"0":5,"1":9}})", "orient"},
           {R"([["a","b"]])", "for a list of token ids"},
           {"5\n1 200\n", "line 2 has 1 200, which can be read in two ways"},
           {"// batch\n[5, 9]", "line 1 has // batch"},
           {"\"[5, 9]\"", "lengths or the ids of one row"},
           {"id,length\n0,\n1,9\n", "line 2 has nothing"},
           {"5\n1,024\n", "line 2 has 1,024, which can be read in two ways"},
           {"5\n1.000\n", "line 2 has 1.000, which can be read in two ways"},
           {"0,5\n1,9\n2,3\n", "without a header"},
           {"id,size\n0,5\n", "line 1 has id,size"},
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
