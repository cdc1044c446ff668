"""How long `tilewright plan` takes, and how much memory, as a fresh process on Linux or macOS."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tilewright as tw
from tilewright.tuning.timer import seconds_per_call

ROUNDS = 3
MEMORY_TARGET_MB = 200
LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
DEEPSEEK_V3 = LLAMA_70B | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "vocab_size": 129280,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}
# The model, the flags, and the target in seconds.
CASES = [
    ("70B", "--hardware 8xh100", 1),
    ("70B", "", 1),
    ("llama-70b", "--hardware 8xh100", 1),
    ("deepseek-v3", "--hardware 8xh200 --dtype fp8", 1),
    ("deepseek-v3/config.json", "--hardware 8xl4", 1),
    ("llama-70b", "--hardware 1024xh100 --batch 4096", 3),
    ("llama-70b", "--hardware 512xh100,256xa100,256xl4 --objective throughput", 3),
    ("llama-70b", "--hardware 1024xh100 --train sharded --batch 1024", 3),
    ("deepseek-v3", "--hardware 1024xh100 --objective throughput", 3),
    ("deepseek-v3", "--hardware 1024xv5p", 3),
]


def write_checkpoint(folder: Path, config: dict, tensors_a_shard: int = 300) -> None:
    """Real headers before sparse data, so that 1.3 TB of weights take no room on the disk."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = list(tw.plan(config, "cuda:4TiB").tensors().values())
    starts, files = range(0, len(tensors), tensors_a_shard), {}
    for number, start in enumerate(starts, 1):
        name, header, end = f"model-{number:05}-of-{len(starts):05}.safetensors", {}, 0
        for tensor in tensors[start : start + tensors_a_shard]:
            size = 2 * tensor.shape[0] * (tensor.shape[1] if len(tensor.shape) > 1 else 1)
            header[tensor.name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end + size]}
            files[tensor.name], end = name, end + size
        text = json.dumps(header).encode()
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def run(arguments: list[str], folder: str) -> tuple[float, float]:
    """The best seconds and the most megabytes over the rounds."""
    peaks = []

    def once() -> None:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in (0, 1):
            raise SystemExit(f"{arguments} failed")
        peaks.append(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)

    return min(seconds_per_call(once) for _ in range(ROUNDS)), max(peaks)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak memory starts at its parent's, so the checkpoints are written by another process.
        subprocess.run([sys.executable, __file__, folder], check=True)
        seconds, megabytes = run(["-c", "import tilewright"], folder)
        print(f"{'import tilewright, for comparison':76}{seconds:5.2f} s {'':12}{megabytes:4.0f} MB")
        for model, flags, target in CASES:
            seconds, megabytes = run(["-m", "tilewright", "plan", model, *flags.split()], folder)
            verdict = "ok" if seconds < target and megabytes < MEMORY_TARGET_MB else "MISSED"
            figures = f"{seconds:5.2f} s (target {target})  {megabytes:4.0f} MB (target {MEMORY_TARGET_MB})"
            print(f"{f'plan {model} {flags}':76}{figures}  {verdict}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        write_checkpoint(Path(sys.argv[1], "llama-70b"), LLAMA_70B)
        write_checkpoint(Path(sys.argv[1], "deepseek-v3"), DEEPSEEK_V3)
    else:
        main()
