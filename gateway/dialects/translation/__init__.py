"""Translation between any two dialects that converse, by way of the neutral model."""

from gateway.dialects.common.reply import Unreadable
from gateway.dialects.common.request_writer import TranslationTarget
from gateway.dialects.translation.losses import Untranslatable
from gateway.dialects.translation.translation import Translation

__all__ = ["Translation", "TranslationTarget", "Unreadable", "Untranslatable"]
