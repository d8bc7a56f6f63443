# EasyNLA's LoRA recipe, on unquantized weights. The other files in this directory add a model.
# Labelling makes about 500,000 paid API calls. docs/scale.md shows how to reuse published labels.
model: Qwen/Qwen3-8B
data:
  corpus: m-a-p/FineFineWeb
  max_documents: 100000
teacher:
  ask: {kind: anthropic, model: claude-sonnet-4-6, max_tokens: 300, concurrency: 64}
av:
  injection: {mode: add, block: 1}
  max_new_tokens: 256
  lora: {rank: 128, alpha: 16}
ar:
  bos: false
  lora: {rank: 128, alpha: 16}
av_sft: {batch_size: 64, learning_rate: 1e-4}
ar_sft: {batch_size: 64, learning_rate: 2e-5}
rl:
  steps: 400
  prompts_per_step: 256
  group_size: 8
  av_learning_rate: 1e-4
  ar_learning_rate: 8e-5
  kl: k3
