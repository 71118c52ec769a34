"""The conformance suite: what every filesystem plugin must do."""
