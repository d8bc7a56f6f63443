# RL with no warm start: fresh adapters, and an AR whose head is the identity.
extends: seeds-1.yaml
av_sft: {steps: 0}
ar_sft: {steps: 0}
