"""Embeds sentences and generates text with real models, compiled by one line each. Needs PyTorch and transformers.

python examples/torch_models.py [--embedder NAME] [--writer NAME] [--weights int8] [--prompt TEXT]
"""

import argparse

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tilewright.integrations.torch import report

SENTENCES = [
    "How do I make a matrix product faster?",
    "Tiling keeps the operands in the cache.",
    "The soup needs salt.",
]


def embed(name, options):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name, dtype=torch.float32)
    model = torch.compile(model.eval(), backend="tilewright", options=options)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    model(**batch)
    with report() as times:
        states = model(**batch).last_hidden_state
    vectors = torch.nn.functional.normalize((states * batch.attention_mask[..., None]).sum(1))
    print(SENTENCES[0])
    for sentence, similarity in zip(SENTENCES[1:], vectors[1:] @ vectors[0], strict=True):
        print(f"  {similarity:5.2f}  {sentence}")
    print(f"\n{times}\n")


def write(name, options, prompt):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    # `generate` calls the model itself, so it is compiled in place.
    model.compile(backend="tilewright", dynamic=True, options=options)
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=32, do_sample=False)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--writer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", choices=["bfloat16", "int8"])
    parser.add_argument("--prompt", default="A compiler makes loops faster by")
    arguments = parser.parse_args()
    with torch.no_grad():
        embed(arguments.embedder, {"weights": arguments.weights})
        write(arguments.writer, {"weights": arguments.weights}, arguments.prompt)
