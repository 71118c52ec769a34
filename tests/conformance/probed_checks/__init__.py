"""Checks that use probes and findings, for the tests of the runner."""
