#pragma once

#include <gmock/gmock.h>

#include <stdexcept>

/// The expression is refused as bad input, with a message that holds `words`.
#define EXPECT_REFUSED(words, ...)          \
  EXPECT_THAT([&] { (void)(__VA_ARGS__); }, \
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(words)))
