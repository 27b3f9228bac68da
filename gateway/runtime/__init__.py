"""The running gateway: its process, its workers, and what is built from each config."""
