"""The `local-gguf` backend: llama.cpp, read and overwritten through its evaluation callback."""
