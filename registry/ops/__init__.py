"""The built-in ops. Each is the object that `registry.get` returns for "opdeck.<name>"."""

from .attention import attention
from .convolution.columns import col2im, im2col
from .convolution.layers import conv, conv_transpose, fused_conv
from .convolution.quantisers import binarize, quantize
from .convolution.shifts import shift
from .ctc import ctc_greedy_decode, ctc_loss
from .detection import box_iou, nms, soft_nms
from .elementwise.dropout import dropout
from .elementwise.formulas import (
    arctan2,
    divide,
    elu,
    erf,
    erfc,
    erfcx,
    eru,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    lerp,
    maximum,
    minimum,
    oru,
    power,
    relu,
    safe_log,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from .lookups import coo_matmul, embedding
from .losses import entropy, log_softmax, softmax, softmax_cross_entropy
from .normalisation.groups import batch_norm, batch_renorm, group_norm
from .normalisation.lrn import local_response_norm
from .normalisation.row_norm import layer_norm, rms_norm
from .optimisers import adadelta, adagrad, adam, adamw, momentum_sgd, nesterov_ag, sgd
from .pooling import average_pool, max_pool, max_unpool, unpool
from .products import linear, matmul
from .resizing import adaptive_average_pool, resize
from .roi.pyramid import multiscale_roi_align
from .roi.regions import roi_average_align, roi_average_pool, roi_max_align, roi_max_pool
from .roi.rotated import roi_align_rotated
from .sampled_loss.logistic import hierarchical_softmax, negative_sampling
from .sampling.deform_conv import deform_conv
from .sampling.deformable_attention import deformable_attention
from .sampling.grid_sample import grid_sample
from .sequences import (
    inverse_permutation,
    lstm,
    lstm_cell,
    pad_sequence,
    permutate,
    transpose_sequence,
)

__all__ = [
    "adadelta",
    "adagrad",
    "adam",
    "adamw",
    "adaptive_average_pool",
    "arctan2",
    "attention",
    "average_pool",
    "batch_norm",
    "batch_renorm",
    "binarize",
    "box_iou",
    "col2im",
    "conv",
    "conv_transpose",
    "coo_matmul",
    "ctc_greedy_decode",
    "ctc_loss",
    "deform_conv",
    "deformable_attention",
    "divide",
    "dropout",
    "elu",
    "embedding",
    "entropy",
    "erf",
    "erfc",
    "erfcx",
    "eru",
    "fused_conv",
    "gelu",
    "grid_sample",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hierarchical_softmax",
    "im2col",
    "inverse_permutation",
    "layer_norm",
    "leaky_relu",
    "lerp",
    "linear",
    "local_response_norm",
    "log_softmax",
    "lstm",
    "lstm_cell",
    "matmul",
    "max_pool",
    "max_unpool",
    "maximum",
    "minimum",
    "momentum_sgd",
    "multiscale_roi_align",
    "negative_sampling",
    "nesterov_ag",
    "nms",
    "oru",
    "pad_sequence",
    "permutate",
    "power",
    "quantize",
    "relu",
    "resize",
    "rms_norm",
    "roi_align_rotated",
    "roi_average_align",
    "roi_average_pool",
    "roi_max_align",
    "roi_max_pool",
    "safe_log",
    "sgd",
    "shift",
    "sigmoid",
    "silu",
    "soft_nms",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "tanh",
    "transpose_sequence",
    "unpool",
]
