"""Numbers, phrases and settings as text, for every view."""
