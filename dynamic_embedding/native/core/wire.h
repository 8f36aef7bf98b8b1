// The messages of one all-to-all: one for each other rank, end to end, in 64-bit words. A rank
// sends itself nothing. A message is a header, a count for each table, then each table's keys and
// rows, where the message has them.
#pragma once

#include <array>
#include <functional>
#include <string>

#include "hash.h"

namespace de {

using Word = int64_t;

// Numbers that the receiver checks or echoes.
using Tag = std::array<Word, 3>;

// Why two ranks whose messages have different signatures cannot go on.
std::string ExplainMismatch(int rank, Word signature, int other_rank, Word other_signature);

struct WireFormat {
  // A hash of the call, on which all ranks must agree. Its low byte is an Activity of roll_call.py.
  Word signature;
  std::vector<size_t> dims;
  bool has_keys;
  bool has_rows;
  bool bfloat16 = false;
};

// The part of one message that belongs to one table.
struct Section {
  size_t count = 0;
  size_t dim = 0;
  bool bfloat16 = false;
  Key* keys = nullptr;
  void* rows = nullptr;

  // Stores `n` rows from number `start` on.
  void PutRows(size_t start, size_t n, const float* from) const;
  void GetRows(float* to) const;
  // The rows in place, or null when they are not float32.
  float* floats() const { return bfloat16 ? nullptr : static_cast<float*>(rows); }
};

class Messages {
 public:
  // Lays out messages with counts[rank * tables + table] entries in the buffer that
  // `allocate(words)` returns, and writes their headers and sizes.
  static Messages Compose(const WireFormat& format, Shard shard, const std::vector<int32_t>& counts,
                          const std::vector<Tag>& tags,
                          const std::function<Word*(size_t)>& allocate, int32_t* sizes);
  // Checks messages that arrived. Their sections are only to be read.
  static Messages Parse(const WireFormat& format, Shard shard, Span<const Word> words,
                        Span<const int32_t> sizes);

  const Section& section(int rank, size_t table) const { return sections_[rank * tables_ + table]; }
  const std::vector<Tag>& tags() const { return tags_; }
  std::vector<int32_t> counts() const;

 private:
  Messages(const WireFormat& format, Shard shard);
  void Place(const WireFormat& format, int rank, Word* message);

  size_t tables_;
  std::vector<Section> sections_;
  std::vector<Tag> tags_;
};

}  // namespace de
