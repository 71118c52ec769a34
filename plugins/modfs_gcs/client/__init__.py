"""Requests to the service: who signs them, how they travel, and when they are tried again."""
