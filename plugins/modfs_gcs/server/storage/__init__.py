"""Buckets and objects in memory."""
