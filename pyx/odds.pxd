# The primitives of odds.h.

cdef extern from "odds.h" nogil:
    enum:
        DOUBLES  # in a register

    ctypedef struct Odds:  # DOUBLES probabilities
        pass

    ctypedef struct OddsRow:
        double* digits
        double* exponents

    Odds load_odds(OddsRow row, Py_ssize_t at)
    void store_odds(OddsRow row, Py_ssize_t at, Odds odds)
    Odds barred(Odds odds, const double* bars)  # zero where a bar is -inf, unchanged where it is 0
    Odds odds_sum(Odds a, Odds b, Odds c)
    Odds odds_product(Odds a, Odds b)  # with its digits brought back to between 1 and 2
    # Divides by a probability that is at least as large, into plain doubles.
    void store_ratios(double* target, Odds odds, double inverse_digits, double exponent)
    # Turns logarithms in `digits`, whole vectors of them, into probabilities as precise as reals.
    void exponentiate(OddsRow row, Py_ssize_t count)
