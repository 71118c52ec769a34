"""The msgpack files of Flax, read without Flax."""
