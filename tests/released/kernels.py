"""A kernel for each op of opdeck 0.1.0, with exactly the parameters that plugin API 1 passes.

Each returns its arguments by name. Ops whose kernels have the same parameters share an entry.
"""

# fmt: off
_SHARED = {
    "adadelta": lambda param, grad, msg, msdx, *, out, rho, eps: locals(),
    "adagrad": lambda param, grad, h, *, out, lr, eps: locals(),
    "adam":
        lambda param, grad, m, v, vhat, *, out, step, lr, beta1, beta2, eps, eta,
            weight_decay: locals(),
    "arctan2 divide maximum minimum power": lambda a, b, *, out: locals(),
    "arctan2_backward divide_backward maximum_backward minimum_backward power_backward":
        lambda dy, a, b, *, out, wrt: locals(),
    "average_pool":
        lambda x, *, out, kernel_size, stride, padding, dilation, ceil_mode, count_include_pad,
            channels_last: locals(),
    "average_pool_backward":
        lambda dy, x, *, out, kernel_size, stride, padding, dilation, ceil_mode, count_include_pad,
            channels_last: locals(),
    "batch_norm":
        lambda x, gamma, beta, running_mean, running_var, *, out, training, decay, unbiased, eps,
            channels_last: locals(),
    "batch_norm_backward":
        lambda dy, x, gamma, beta, running_mean, running_var, *, out, training, decay, unbiased,
            eps, channels_last, wrt: locals(),
    "batch_renorm":
        lambda x, gamma, beta, running_mean, running_var, *, out, rmax, dmax, update_statistics,
            decay, eps, channels_last: locals(),
    "batch_renorm_backward":
        lambda dy, x, gamma, beta, running_mean, running_var, *, out, rmax, dmax, update_statistics,
            decay, eps, channels_last, wrt: locals(),
    "binarize erfc erfcx relu sigmoid tanh": lambda x, *, out: locals(),
    "binarize_backward erfc_backward erfcx_backward relu_backward sigmoid_backward tanh_backward":
        lambda dy, x, *, out: locals(),
    "col2im": lambda col, *, out, output_size, stride, padding, dilation, channels_last: locals(),
    "col2im_backward":
        lambda dy, col, *, out, output_size, stride, padding, dilation, channels_last: locals(),
    "conv":
        lambda x, weight, bias, *, out, stride, padding, dilation, groups, channels_last: locals(),
    "conv_backward":
        lambda dy, x, weight, bias, *, out, stride, padding, dilation, groups, channels_last,
            wrt: locals(),
    "conv_transpose":
        lambda x, weight, bias, *, out, stride, padding, dilation, groups, output_size,
            channels_last: locals(),
    "conv_transpose_backward":
        lambda dy, x, weight, bias, *, out, stride, padding, dilation, groups, output_size,
            channels_last, wrt: locals(),
    "coo_matmul": lambda data, row, col, b, *, out, num_rows: locals(),
    "coo_matmul_backward": lambda dy, data, row, col, b, *, out, num_rows, wrt: locals(),
    "ctc_greedy_decode": lambda logits, input_lengths, *, out, blank: locals(),
    "ctc_loss":
        lambda logits, labels, input_lengths, label_lengths, *, out, blank, reduction,
            zero_infinity: locals(),
    "ctc_loss_backward":
        lambda dy, logits, labels, input_lengths, label_lengths, *, out, blank, reduction,
            zero_infinity: locals(),
    "elu": lambda x, *, out, alpha: locals(),
    "elu_backward": lambda dy, x, *, out, alpha: locals(),
    "embedding": lambda ids, weight, *, out, ignore_index: locals(),
    "embedding_backward": lambda dy, ids, weight, *, out, ignore_index: locals(),
    "entropy": lambda p, *, out, axis: locals(),
    "entropy_backward": lambda dy, p, *, out, axis: locals(),
    "eru oru": lambda x, *, out, r: locals(),
    "eru_backward oru_backward": lambda dy, x, *, out, r: locals(),
    "group_norm": lambda x, gamma, beta, *, out, groups, eps, channels_last: locals(),
    "group_norm_backward":
        lambda dy, x, gamma, beta, *, out, groups, eps, channels_last, wrt: locals(),
    "hierarchical_softmax":
        lambda x, labels, weight, paths, codes, begins, *, out, reduction: locals(),
    "hierarchical_softmax_backward":
        lambda dy, x, labels, weight, paths, codes, begins, *, out, reduction, wrt: locals(),
    "im2col": lambda x, *, out, kernel_size, stride, padding, dilation, channels_last: locals(),
    "im2col_backward":
        lambda dy, x, *, out, kernel_size, stride, padding, dilation, channels_last: locals(),
    "inverse_permutation": lambda indices, *, out: locals(),
    "lerp": lambda p, a, b, *, out: locals(),
    "lerp_backward": lambda dy, p, a, b, *, out, wrt: locals(),
    "local_response_norm": lambda x, *, out, size, k, alpha, beta, channels_last: locals(),
    "local_response_norm_backward":
        lambda dy, x, *, out, size, k, alpha, beta, channels_last: locals(),
    "log_softmax softmax": lambda x, *, out, axis: locals(),
    "log_softmax_backward softmax_backward": lambda dy, x, *, out, axis: locals(),
    "lstm_cell": lambda c_prev, gates, *, out, gate_order: locals(),
    "lstm_cell_backward": lambda dc, dh, c_prev, gates, *, out, gate_order, wrt: locals(),
    "max_pool":
        lambda x, *, out, kernel_size, stride, padding, dilation, ceil_mode, return_indices,
            channels_last: locals(),
    "max_pool_backward":
        lambda dy, x, indices, *, out, kernel_size, stride, padding, dilation, ceil_mode,
            return_indices, channels_last: locals(),
    "max_unpool": lambda x, indices, *, out, output_size, channels_last: locals(),
    "max_unpool_backward": lambda dy, x, indices, *, out, output_size, channels_last: locals(),
    "momentum_sgd": lambda param, grad, v, *, out, lr, momentum, nesterov: locals(),
    "multiscale_roi_align":
        lambda levels, boxes, batch_indices, *, out, output_size, spatial_scales, sampling_ratio,
            aligned, mode, canonical_size, canonical_level, box_format, channels_last: locals(),
    "multiscale_roi_align_backward":
        lambda dy, levels, boxes, batch_indices, *, out, output_size, spatial_scales,
            sampling_ratio, aligned, mode, canonical_size, canonical_level, box_format,
            channels_last: locals(),
    "negative_sampling": lambda x, samples, weight, *, out, ignore_index, reduction: locals(),
    "negative_sampling_backward":
        lambda dy, x, samples, weight, *, out, ignore_index, reduction, wrt: locals(),
    "nesterov_ag": lambda param, grad, v, *, out, lr, momentum: locals(),
    "nms": lambda boxes, scores, groups, *, out, iou_threshold: locals(),
    "pad_sequence": lambda sequences, *, out, length, fill: locals(),
    "pad_sequence_backward": lambda dy, sequences, *, out, length, fill: locals(),
    "permutate": lambda x, indices, *, out, axis, inverse: locals(),
    "permutate_backward": lambda dy, x, indices, *, out, axis, inverse: locals(),
    "quantize": lambda x, *, out, bits: locals(),
    "quantize_backward": lambda dy, x, *, out, bits: locals(),
    "roi_average_align":
        lambda x, boxes, batch_indices, *, out, output_size, spatial_scale, sampling_ratio, aligned,
            box_format, channels_last: locals(),
    "roi_average_align_backward":
        lambda dy, x, boxes, batch_indices, *, out, output_size, spatial_scale, sampling_ratio,
            aligned, box_format, channels_last: locals(),
    "roi_average_pool":
        lambda x, boxes, batch_indices, *, out, output_size, spatial_scale, inclusive, box_format,
            channels_last: locals(),
    "roi_average_pool_backward":
        lambda dy, x, boxes, batch_indices, *, out, output_size, spatial_scale, inclusive,
            box_format, channels_last: locals(),
    "roi_max_align":
        lambda x, boxes, batch_indices, *, out, output_size, spatial_scale, sampling_ratio, aligned,
            fill, box_format, channels_last: locals(),
    "roi_max_align_backward":
        lambda dy, x, boxes, batch_indices, *, out, output_size, spatial_scale, sampling_ratio,
            aligned, fill, box_format, channels_last: locals(),
    "roi_max_pool":
        lambda x, boxes, batch_indices, *, out, output_size, spatial_scale, inclusive, fill,
            box_format, channels_last: locals(),
    "roi_max_pool_backward":
        lambda dy, x, boxes, batch_indices, *, out, output_size, spatial_scale, inclusive, fill,
            box_format, channels_last: locals(),
    "safe_log": lambda x, *, out, floor: locals(),
    "safe_log_backward": lambda dy, x, *, out, floor: locals(),
    "sgd": lambda param, grad, *, out, lr: locals(),
    "shift": lambda x, *, out, kernel_size, dilation, channels_last: locals(),
    "shift_backward": lambda dy, x, *, out, kernel_size, dilation, channels_last: locals(),
    "softmax_cross_entropy":
        lambda logits, labels, class_weight, *, out, ignore_index, reduction: locals(),
    "softmax_cross_entropy_backward":
        lambda dy, logits, labels, class_weight, *, out, ignore_index, reduction: locals(),
    "softplus": lambda x, *, out, beta: locals(),
    "softplus_backward": lambda dy, x, *, out, beta: locals(),
    "transpose_sequence": lambda sequences, *, out: locals(),
    "transpose_sequence_backward": lambda dy, sequences, *, out: locals(),
    "unpool": lambda x, *, out, kernel_size, stride, padding, output_size, channels_last: locals(),
    "unpool_backward":
        lambda dy, x, *, out, kernel_size, stride, padding, output_size, channels_last: locals(),
}
# fmt: on

KERNELS = {name: kernel for names, kernel in _SHARED.items() for name in names.split()}
