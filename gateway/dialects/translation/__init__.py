"""Between any two of chat, Responses and Messages. Each dialect has a reader and a writer of its requests,
which meet in a `Prompt`, and of its replies, which meet in `Blocks`."""

from gateway.dialects.translation.prompt import TranslationTarget, Untranslatable
from gateway.dialects.translation.reply import Unreadable
from gateway.dialects.translation.translation import Translation

__all__ = ["Translation", "TranslationTarget", "Unreadable", "Untranslatable"]
