"""The GGUF files of llama.cpp and its kin."""
