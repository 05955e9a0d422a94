/* Philox4x32-10, for the CPU and the GPU; see common/formulas.cuh. It is the counter-based random
 * number generator of Salmon, Moraes, Dror and Shaw's "Parallel random numbers: as easy as
 * 1, 2, 3". */

enum { PHILOX_WORDS = 4 };

typedef struct {
    unsigned words[PHILOX_WORDS];
} PhiloxBlock;

/* The counter's upper two words are 0. */
FORMULA PhiloxBlock philox(unsigned low, unsigned high, unsigned key_low, unsigned key_high) {
    unsigned a = low, b = high, c = 0, d = 0;
    UNROLLED for (int round = 0; round < 10; round++) {
        const unsigned long long first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
        a = (unsigned)(second >> 32) ^ b ^ key_low, b = (unsigned)second;
        c = (unsigned)(first >> 32) ^ d ^ key_high, d = (unsigned)first;
        key_low += 0x9E3779B9u, key_high += 0xBB67AE85u;
    }
    const PhiloxBlock block = {{a, b, c, d}};
    return block;
}
