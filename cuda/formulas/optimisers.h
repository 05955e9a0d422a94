/* The optimisers' rules, for the CPU and the GPU; see common/formulas.cuh.
 *
 * registry/lowering/optimisers.py works out their coefficients in double precision.
 */

enum OptimiserRule { SGD, MOMENTUM, LOOK_AHEAD, ADAGRAD, ADADELTA, ADAM, AMSGRAD };

FORMULA vec accelerate(vec grad, vec* v, real lr, real momentum) {
    return *v = momentum * *v - lr * grad;
}

/* Moves a running mean by `share` of the way to `value`. */
FORMULA vec follow(vec* mean, vec value, real share) { return *mean += share * (value - *mean); }

FORMULA vec adagrad_step(vec grad, vec* h, real lr, real eps) {
    *h += grad * grad;
    return lr * grad / (vec_sqrt(*h) + eps);
}

FORMULA vec adadelta_step(vec grad, vec* msg, vec* msdx, real share, real eps) {
    vec step = vec_sqrt((*msdx + eps) / (follow(msg, grad * grad, share) + eps)) * grad;
    follow(msdx, step * step, share);
    return step;
}

/* `vhat` may be null. */
FORMULA vec adam_step(vec grad, vec* m, vec* v, vec* vhat, real lr, real m_share, real v_share,
                      real eps) {
    vec square = follow(v, grad * grad, v_share);
    if (vhat)
        square = *vhat = choose(either(at_least(*vhat, square), is_nan(*vhat)), *vhat, square);
    return lr * follow(m, grad, m_share) / (vec_sqrt(square) + eps);
}

/* Returns the new parameter. `s` is the state, and `c` the coefficients. */
FORMULA vec updated(int rule, vec param, vec grad, vec* s, const real* c) {
    switch (rule) {
        case SGD:
            return param - c[0] * grad;
        case MOMENTUM:
            return param + accelerate(grad, s, c[0], c[1]);
        case LOOK_AHEAD:
            return param + (c[2] * accelerate(grad, s, c[0], c[1]) - c[3] * grad);
        case ADAGRAD:
            return param - adagrad_step(grad, s, c[0], c[1]);
        case ADADELTA:
            return param - adadelta_step(grad, s, s + 1, c[0], c[1]);
        case ADAM:
            return param - (adam_step(grad, s, s + 1, 0, c[0], c[1], c[2], c[3]) + c[4] * param);
        default:
            return param -
                   (adam_step(grad, s, s + 1, s + 2, c[0], c[1], c[2], c[3]) + c[4] * param);
    }
}
