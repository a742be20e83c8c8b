"""How far a 16-bit model's small effects are from float32's, in its own arithmetic and with a tolerance.

    python run.py python benchmarks/sixteen_bits.py [MODEL] [--layer N]

The sites are one layer's heads at the last token of 8 IOI prompts.
"""

import argparse
import tempfile

import numpy as np
from timings import record, timed

from glassbox import Lab

ROWS = 8


def sweep(lab: Lab, layer: int, heads: int, tolerance: float = 0) -> tuple[float, np.ndarray, dict]:
    params = {"sites": [f"{layer}.{head}@end" for head in range(heads)], "rows": ROWS, "tolerance": tolerance}
    seconds, reply = timed(lambda: lab.run_experiment("activation_patching", "ioi", params))
    return seconds, np.array(list(record(reply)["effects"].values())), record(reply)


def main(model: str, layer: int) -> None:
    with tempfile.TemporaryDirectory() as home, Lab(home) as lab:
        heads = lab.load_model(model, precision="float32")["heads"]
        _, expected, _ = sweep(lab, layer, heads)
    print(f"In float32, the median effect is {np.median(np.abs(expected)):.1e}, the largest {abs(expected).max():.1e}.")

    def show(name: str, seconds: float, effects: np.ndarray, stored: dict) -> None:
        errors = np.abs(effects - expected)
        shown = f"{(errors < np.abs(expected) / 10).sum()} of {heads} are right within a tenth"
        noise = f", and its rounding_noise is {stored['rounding_noise']:.1e}" if "rounding_noise" in stored else ""
        print(f"{name}: {seconds:.0f} s. The median error is {np.median(errors):.1e}, the largest {errors.max():.1e}.")
        print(f"  {shown}{noise}.", flush=True)

    with tempfile.TemporaryDirectory() as home, Lab(home) as lab:
        lab.load_model(model, precision="bfloat16")
        show("All in bfloat16", *sweep(lab, layer, heads))
        show("With a tolerance", *sweep(lab, layer, heads, 0.005))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--layer", type=int, default=16)
    options = parser.parse_args()
    main(options.model, options.layer)
