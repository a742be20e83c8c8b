"""The `local-gguf` backend reads and overwrites llama.cpp's activations through its evaluation callback."""
