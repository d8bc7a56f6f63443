# kitft's full fine-tune. The other files in this directory add a model.
# Labelling makes about 500,000 paid API calls. docs/scale.md shows how to reuse published labels.
model: Qwen/Qwen2.5-7B-Instruct
data:
  corpus: openbmb/Ultra-FineWeb::en
  text_column: content
  max_documents: 100000
teacher:
  ask: {kind: anthropic, model: claude-sonnet-4-6, max_tokens: 300, concurrency: 64}
av:
  injection: {mode: replace}
  max_new_tokens: 150
  lora: null
ar:
  bos: true
  lora: null
av_sft: {batch_size: 256, learning_rate: 2e-5, mean_over: rows}
ar_sft: {batch_size: 256, learning_rate: 2e-5}
rl:
  steps: 4000
  prompts_per_step: 128
  group_size: 8
  av_learning_rate: 1.41e-5
  ar_learning_rate: 1.41e-5
  kl: k2
  length_penalty: 0
  ar_learns_from_capped: false
