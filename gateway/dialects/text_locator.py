# ALIAS: TEXT_LOCATORS[name] -> dialect.text_locator
from gateway.dialects.registry import DIALECTS

TEXT_LOCATORS = {name: dialect.text_locator for name, dialect in DIALECTS.items()}
