# The first run's SFT, with another RL order.
extends: seeds-1.yaml
seeds: {rl_order: 1, rollouts: 3}
start: {av: runs/seeds-1/av_sft, ar: runs/seeds-1/ar_sft}
av_sft: {steps: 0}
ar_sft: {steps: 0}
