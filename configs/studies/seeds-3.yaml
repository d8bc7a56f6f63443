# A new SFT, from other initial adapters.
extends: seeds-1.yaml
seeds: {init: 1, rollouts: 2}
