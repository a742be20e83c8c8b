"""Writes a GPT-2, Llama, Qwen2, Qwen3 or Qwen3.5 checkpoint as a GGUF file.

    python run.py python benchmarks/to_gguf.py openai-community/gpt2 gpt2-q8_0.gguf --type Q8_0

llama.cpp's llama-quantize makes the other types from an F32 file.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.gguf_writer import convert

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("--type", default="F32", choices=["F32", "F16", "BF16", "Q8_0", "Q4_0"])
    options = parser.parse_args()
    print(convert(options.model, options.file, options.type))
