"""What each vendor and model family accepts and sends, as data. Each rule names its source."""
