"""An opdeck plugin: the op `cosine_similarity`, and a CPU kernel for the built-in `max_pool`."""

from .ops import cosine_similarity

__all__ = ["cosine_similarity"]
