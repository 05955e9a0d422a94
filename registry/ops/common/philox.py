"""The counter-based random numbers of Philox4x32-10, for references."""

import numpy as np

from ...core.arrays import Array

_WORD = np.uint64(2**32)


def random_words(seed: int, count: int) -> Array:
    """Return the first `count` 32-bit words for a 64-bit key: four for each counter from 0."""
    b, a = np.divmod(np.arange(-(-count // 4), dtype=np.uint64), _WORD)
    c = d = np.zeros_like(a)
    for turn in range(10):
        key_low = np.uint64((seed + turn * 0x9E3779B9) % 2**32)
        key_high = np.uint64(((seed >> 32) + turn * 0xBB67AE85) % 2**32)
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b = (second // _WORD) ^ b ^ key_low, second % _WORD
        c, d = (first // _WORD) ^ d ^ key_high, first % _WORD
    return np.stack([a, b, c, d], axis=1).ravel()[:count]
