"""CUDA graph capture."""

import gc

import torch


def capture(work):
    gc.collect()  # What earlier tests left behind must not free GPU memory in the middle of the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph
