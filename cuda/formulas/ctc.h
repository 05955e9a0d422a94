/* Masked logits in CTC's gradient, for the CPU and the GPU.
 *
 * Where a target needs a class that is masked, by the dtype's least value or the like, every
 * alignment is astronomically unlikely. The gradient depends only on their ratios, but beside such
 * an exponent all else is rounded away. So the gradient takes a masked logit as 0, times 2 to a
 * whole power that keeps the masks in order, is far below any ordinary exponent, and adds exactly.
 *
 * This is in the common subset of C and C++.
 */

/* `peak` is the largest logit of its frame. A frame that is all huge has no masks. */
FORMULA int is_mask(double logit, double peak) {
    return logit < -0x1p32 && logit - logit == 0 && fabs(peak) < 0x1p16;
}

FORMULA double mask_exponent(double logit) { return rint(-0x1p28 * log2(-logit)); }
