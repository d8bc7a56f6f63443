# Without the KL term the AV stops closing its tag, so whole completions are scored.
extends: cold-start-kl.yaml
rl: {kl_beta: 0, require_tags: false}
