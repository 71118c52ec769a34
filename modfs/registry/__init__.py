"""Plugins of every sort: how they are found and loaded, and a filesystem's options."""
