# The first run's SFT and RL order, with other rollouts.
extends: seeds-1.yaml
seeds: {rollouts: 1}
start: {av: runs/seeds-1/av_sft, ar: runs/seeds-1/ar_sft}
av_sft: {steps: 0}
ar_sft: {steps: 0}
