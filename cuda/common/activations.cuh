// The activations that a product can apply as it stores its result:
// `Activations<R>::activate(activation, x)` and `activation_gradient(activation, x, dy)`.
#pragma once

#include "common/formulas.cuh"

template <typename real> struct Activations {
    FORMULA_TYPES
#include "formulas/activations.h"
};
