# `nla demo`: smollm2-135m.yaml's method on far fewer rows. docs/small.md gives the reasons.
model: HuggingFaceTB/SmolLM2-135M-Instruct
layer: 20

data:
  max_documents: 440
  # Sample short prefixes densely, since extraction time grows with the number of tokens.
  extraction: {positions_per_document: 20, min_position: 12, max_tokens: 56}
  splits:
    heldout: {share: 64, positions_per_document: 4, min_position: 50, max_tokens: 96}
    av_sft: {share: 280}
    ar_sft: {share: 88, positions_per_document: 14}
    rl: {share: 8, positions_per_document: 2}

teacher: {related_words: 6, continuations: 3}

av:
  template: "Explain this vector:\n{injection_char}"
  max_new_tokens: 48
  lora: {rank: 16, alpha: 4}
ar:
  lora: {rank: 16, alpha: 4}

av_sft:
  steps: 40
  batch_size: 4
  drills_per_step: 4
  drill_batch_size: 24
  repeat_margin: 4
  learning_rate: 4e-3
  warmup_steps: 10
  final_fraction: 0.02
ar_sft:
  own_texts: true
  batch_size: 16
  head_fit_rows: 1232
  learning_rate: 3e-3
  warmup_steps: 5
  final_fraction: 0.02
rl:
  steps: 2
  prompts_per_step: 3
  group_size: 4
  temperature: 0.6
  av_learning_rate: 5e-5
  ar_learning_rate: 5e-5
  length_penalty: 0
  eval_rows: 32
eval: {limit: 192}
