"""Hugging Face configs, tokenizers and safetensors files."""
