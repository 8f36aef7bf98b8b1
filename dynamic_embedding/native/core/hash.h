#pragma once

#include <random>

#include "base.h"

namespace de {

// The SplitMix64 finalizer. It places keys in checkpoint parts, so it can never change.
inline uint64_t Mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// One rank's place among the ranks that share a table.
struct Shard {
  int rank = 0;
  int count = 1;
  int first = 0;  // The job's number for rank 0 of these, which messages use.

  int Owner(Key key) const { return (static_cast<__uint128_t>(Mix64(key)) * count) >> 64; }
  bool Owns(Key key) const { return count == 1 || Owner(key) == rank; }
};

// The hash of in-memory indexes. It is unrelated to Mix64, or one rank's keys would cluster, and
// salted, so that no set of ids is slow in every process. No result depends on it.
class IndexHash {
 public:
  uint64_t operator()(Key key) const {
    uint64_t x = (key ^ salt_) * 0xff51afd7ed558ccdULL;
    return (x ^ (x >> 32)) * 0xc4ceb9fe1a85ec53ULL;
  }

 private:
  static uint64_t ProcessSalt() {
    static const uint64_t salt = Mix64(std::random_device()());
    return salt;
  }
  uint64_t salt_ = ProcessSalt();
};

}  // namespace de
