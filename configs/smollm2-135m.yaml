# An NLA that trains on 2 CPU cores. docs/small.md has its metrics and explains each setting.
model: HuggingFaceTB/SmolLM2-135M-Instruct
layer: 20

data:
  max_documents: 1600
  extraction: {positions_per_document: 44, min_position: 16, max_tokens: 160}
  splits:
    heldout: {share: 14, positions_per_document: 8, min_position: 50, max_tokens: 256}
    av_sft: {share: 58}
    ar_sft: {share: 22, positions_per_document: 28}
    rl: {share: 6, positions_per_document: 16}

teacher: {related_words: 10, continuations: 4, quoted_tokens: 2}

av:
  template: "Explain this vector:\n{injection_char}"
  max_new_tokens: 54
  lora: {rank: 64, alpha: 4}
ar:
  lora: {rank: 32, alpha: 4}

av_sft:
  steps: 190
  batch_size: 6
  drills_per_step: 6
  drill_batch_size: 32
  repeat_margin: 4
  learning_rate: 2.5e-3
  warmup_steps: 20
  final_fraction: 0.02
ar_sft:
  own_texts: true
  batch_size: 24
  head_fit_rows: 3072
  learning_rate: 3e-3
  warmup_steps: 10
  final_fraction: 0.02
rl:
  steps: 16
  prompts_per_step: 16
  group_size: 4
  temperature: 0.6
  av_learning_rate: 3e-4
  ar_learning_rate: 1e-4
  length_penalty: 0
  check_every: 16
  eval_every: 16
  eval_rows: 192
eval: {limit: 1024}
