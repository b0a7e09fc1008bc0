"""Runs a pruned Hugging Face folder on PyTorch's own 2:4 kernels, and compares it with the dense products.

python python/examples/semi_structured.py MODEL
"""

import sys

import torch
from torch.sparse import to_sparse_semi_structured
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16).cuda()
ids = torch.randint(1000, (1, 128), device="cuda")
with torch.no_grad():
    dense = model(ids).logits.float()
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(to_sparse_semi_structured(layer.weight))
    print(f"the logits differ by {(model(ids).logits - dense).norm() / dense.norm():.1%}")
