"""The built-in ops. Each is the object that `registry.get` returns for its name."""

from .columns import col2im, im2col
from .convolution import binarize, conv, conv_transpose, quantize, shift
from .ctc import ctc_greedy_decode, ctc_loss
from .lookups import coo_matmul, embedding
from .losses import entropy, log_softmax, softmax, softmax_cross_entropy
from .pooling import average_pool, max_pool, max_unpool, unpool
from .roi import roi_average_align, roi_average_pool, roi_max_align, roi_max_pool
from .sampled import hierarchical_softmax, negative_sampling
from .sequences import inverse_permutation, lstm_cell, pad_sequence, permutate, transpose_sequence

__all__ = [
    "average_pool",
    "binarize",
    "col2im",
    "conv",
    "conv_transpose",
    "coo_matmul",
    "ctc_greedy_decode",
    "ctc_loss",
    "embedding",
    "entropy",
    "hierarchical_softmax",
    "im2col",
    "inverse_permutation",
    "log_softmax",
    "lstm_cell",
    "max_pool",
    "max_unpool",
    "negative_sampling",
    "pad_sequence",
    "permutate",
    "quantize",
    "roi_average_align",
    "roi_average_pool",
    "roi_max_align",
    "roi_max_pool",
    "shift",
    "softmax",
    "softmax_cross_entropy",
    "transpose_sequence",
    "unpool",
]
