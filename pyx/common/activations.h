/* cuda/formulas/activations.h, for vectors. */
#ifndef OPDECK_ACTIVATIONS_H
#define OPDECK_ACTIVATIONS_H

#include "common/formulas.h"

#include "formulas/activations.h"

#endif
