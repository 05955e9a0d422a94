"""For each family, the error scales: the size of the terms that make each element of a result.

They follow two rules. A sum counts its terms' absolute values. A function of a rounded argument
also counts what that rounding does to it, so `exp(t)` has the scale `exp(t) * (1 + |t|)`.
"""
