"""Which plugin serves a scheme, and with which options."""
