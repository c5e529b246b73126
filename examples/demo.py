"""Compiles an RMSNorm, shows each level of its IR and its binary, and compares it with eager."""

import torch

import pipeline

LEVELS = {
    "import": "The graph: tensor values",
    "fuse": "Fused: one kernel, as the scalar code of one element",
    "tile": "Tiled: programs and lanes, with every access masked",
    "eliminate-masks": "Without the masks that are proved needless",
    "lower-to-ttir": "Triton IR",
}


def rms_norm(x, weight):
    wide = x.float()
    scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * (wide * scale).to(x.dtype)


def show(title, text):
    print(f"\n=== {title} ===\n{text.rstrip()}")


def main():
    device, target = "cpu", "sm_90"
    if torch.cuda.is_available():
        device, target = "cuda", "sm_{}{}".format(*torch.cuda.get_device_capability())
    torch.manual_seed(0)
    x = torch.randn(4, 200, 7168, dtype=torch.bfloat16, device=device)
    weight = torch.randn(7168, dtype=torch.bfloat16, device=device)

    program = pipeline.export(rms_norm, (x, weight), target=target, options={"fallback": "error"})
    for stage, title in LEVELS.items():
        show(f'{title}: program.ir(after="{stage}")', program.ir(after=stage))

    (kernel,) = program.kernels
    ptx = [line for line in kernel.ptx.splitlines() if line.strip()]
    show(f"PTX: the first 30 of {len(ptx)} lines", "\n".join(ptx[:30]))
    show("Binary", f"{kernel.name}: a cubin of {len(kernel.binary):,} bytes for {target}")

    result, expected = program(x, weight), rms_norm(x, weight)
    torch.testing.assert_close(result, expected)
    place = torch.cuda.get_device_name() if device == "cuda" else "the TTIR interpreter (no GPU)"
    equal = f"{(result == expected).sum().item():,} of {result.numel():,} elements are identical"
    show("Result", f"Ran on {place}.\nMatches eager within bfloat16 tolerance; {equal}.")


if __name__ == "__main__":
    main()
