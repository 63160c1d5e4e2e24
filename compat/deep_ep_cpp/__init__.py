"""DeepEP 1.x's name for `deep_ep._C`, which install checks import."""

from deep_ep._C import *  # noqa: F403
