"""Debug mode: guards around the outputs, and a check of every row that a call delivers. See docs/debugging.md."""

from expertway.debug.checked import Checked
from expertway.debug.findings import CorruptionError
from expertway.debug.setting import agree_on_debug

__all__ = ["Checked", "CorruptionError", "agree_on_debug"]
