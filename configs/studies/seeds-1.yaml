# The first of four runs that differ only in their seeds. Train it with --out runs/seeds-1.
extends: ../easynla/qwen2.5-7b-L20.yaml
seeds: {init: 0, sft_order: 0, rl_order: 0, rollouts: 0}
rl: {steps: 600, check_every: 1}  # The warm-start study plots every step.
