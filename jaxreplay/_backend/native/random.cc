// Random bits, as `jax.random.bits` draws them from JAX's default kind of key.
//
// On a CPU, XLA makes a loop and a dozen kernels of these few words.

#include "call.h"

namespace jaxreplay {
namespace {

uint32_t RotateLeft(uint32_t word, int bits) { return word << bits | word >> (32 - bits); }

// Threefry-2x32 with 20 rounds (Salmon et al. 2011) of the counter (0, i), folded into one word.
uint32_t Threefry(uint32_t key_0, uint32_t key_1, uint32_t i) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t schedule[3] = {key_0, key_1, key_0 ^ key_1 ^ 0x1BD11BDA};
  uint32_t left = schedule[0];
  uint32_t right = schedule[1] + i;
  for (uint32_t group = 0; group < 5; group++) {
    for (int bits : kRotations[group % 2]) {
      left += right;
      right = RotateLeft(right, bits) ^ left;
    }
    left += schedule[(group + 1) % 3];
    right += schedule[(group + 2) % 3] + group + 1;
  }
  return left ^ right;
}

}  // namespace

//   inputs:  the key's two words
//   results: the random words
void RandomBits(Call& call) {
  auto key = call.Input<uint32_t>(2);
  auto words = call.Result<uint32_t>();
  for (size_t i = 0; i < words.size; i++) words[i] = Threefry(key[0], key[1], i);
}

}  // namespace jaxreplay
