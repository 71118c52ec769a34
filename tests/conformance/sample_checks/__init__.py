"""Checks that go wrong in every way, to test the harness itself."""
