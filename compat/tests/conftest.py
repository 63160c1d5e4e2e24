from support.plugin import *  # noqa: F403
