// Counter-based random numbers: an item's words follow from its number and the call's state.

enum { RANDOM_BLOCKS = NNC_RANDOM_WORDS / 4 };

// Philox 4x32-10 (Salmon et al., 2011), in place, on `blocks` counters side by side so that the
// inner loop vectorises. Word w of block b is words[w * blocks + b].
INLINE void philox(uint32_t *words, int blocks, uint64_t key) {
    uint32_t *a = words, *b = a + blocks, *c = b + blocks, *d = c + blocks;
    uint32_t first = (uint32_t)key, second = (uint32_t)(key >> 32);
    for (int round = 0; round < 10; round++, first += 0x9E3779B9, second += 0xBB67AE85) {
        for (int i = 0; i < blocks; i++) {
            uint64_t left = (uint64_t)a[i] * 0xD2511F53, right = (uint64_t)c[i] * 0xCD9E8D57;
            a[i] = (uint32_t)(right >> 32) ^ b[i] ^ first;
            b[i] = (uint32_t)right;
            c[i] = (uint32_t)(left >> 32) ^ d[i] ^ second;
            d[i] = (uint32_t)left;
        }
    }
}

ITEM_KERNEL(derive_random_state, nnc_random_seed) {
    const uint64_t *key = (const uint64_t *)operands[1];
    uint32_t *state = (uint32_t *)operands[0] + 4 * item;
    for (int i = 0; i < 4; i++)
        state[i] = key ? (uint32_t)(key[i / 2 * arguments->key_stride] >> i % 2 * 32) : 0;
    philox(state, 1, arguments->seed);
    philox(state, 1, arguments->stream);
}

// Half of the state is the key, and half is the upper part of every counter.
INLINE void draw_words(uint32_t *words, const uint32_t *state, int64_t item) {
    uint64_t first = (uint64_t)item * RANDOM_BLOCKS;
    for (int i = 0; i < RANDOM_BLOCKS; i++) {
        words[i] = (uint32_t)first + i;
        words[RANDOM_BLOCKS + i] = (uint32_t)(first >> 32);
        words[2 * RANDOM_BLOCKS + i] = state[2];
        words[3 * RANDOM_BLOCKS + i] = state[3];
    }
    philox(words, RANDOM_BLOCKS, (uint64_t)state[1] << 32 | state[0]);
}

// Numbers spread evenly over (-1/2, 1/2). Each has 55 bits before it is rounded, so that those
// near 0, which become a normal distribution's tails, are precise in float32 too. None is 0.
ITEM_KERNEL(draw_offsets, nnc_random_draw) {
    enum { EACH = NNC_RANDOM_WORDS / 2 };
    uint32_t words[NNC_RANDOM_WORDS];
    draw_words(words, (const uint32_t *)operands[1], item);
    real *offsets = (real *)operands[0] + item * EACH;
    int64_t count = min64(EACH, arguments->count - item * EACH);
    for (int64_t i = 0; i < count; i++) {
        real fraction = (real)(int32_t)(words[EACH + i] >> 8 | 1) / (1 << 24);
        offsets[i] = ((real)(int32_t)words[i] + fraction) / (real)(1ll << 32);
    }
}

ITEM_KERNEL(draw_mask, nnc_random_draw) {
    enum { EACH = NNC_RANDOM_WORDS };
    uint32_t words[NNC_RANDOM_WORDS], threshold = (uint32_t)arguments->threshold;
    draw_words(words, (const uint32_t *)operands[1], item);
    uint8_t *kept = (uint8_t *)operands[0] + item * EACH, any = arguments->threshold >> 32 == 0;
    int64_t count = min64(EACH, arguments->count - item * EACH);
    for (int64_t i = 0; i < count; i++) kept[i] = any & (words[i] >= threshold);
}
