"""Read and write NLAs and base models, in native and PyTorch formats."""
