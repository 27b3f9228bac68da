"""One model call's way to a provider and back."""
