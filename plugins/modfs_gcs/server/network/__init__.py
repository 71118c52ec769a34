"""Sockets, and the speed of the link."""
