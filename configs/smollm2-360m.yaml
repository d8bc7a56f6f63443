# A short run on a second model, for cross-model studies. It learns little beyond the last token.
extends: demo.yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct
layer: 21

data:
  max_documents: 170
  extraction: {positions_per_document: 24, min_position: 8, max_tokens: 32}
  splits:
    heldout: {share: 24, max_tokens: 64}
    av_sft: {share: 110}
    ar_sft: {share: 32, positions_per_document: 16}
    rl: {share: 4}
teacher: {related_words: 0, continuations: 1}
av: {max_new_tokens: 32}
av_sft: {steps: 24, learning_rate: 3e-3}
ar_sft: {own_texts: false, steps: 16, head_fit_rows: 512}
rl: {steps: 0}
eval: {limit: 96}
